"""The error that ends a command with a message instead of a traceback."""


class InputError(Exception):
    """Something that the user gave cannot be used. The message names it, and the cause."""
