"""What this package raises. Each message names the cause."""


class MonsoonError(RuntimeError):
    """The base of this package's exceptions."""
