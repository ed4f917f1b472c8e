"""What reading a body may raise."""


class BodyError(ValueError):
    """The body is not what its route takes: a JSON object, or a form."""
