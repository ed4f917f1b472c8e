"""HTTP headers."""

Headers = list[tuple[bytes, bytes]]  # names are in lower case
