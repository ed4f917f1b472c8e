"""Continues a stream whose worker failed, from the token ids of its prompt and of what its client has got."""
