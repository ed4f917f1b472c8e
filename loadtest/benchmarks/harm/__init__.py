"""Whether the default policy ever does worse than a plain one, over generated scenarios."""
