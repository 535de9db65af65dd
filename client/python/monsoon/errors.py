"""What this package raises. Each message names the cause."""


class MonsoonError(RuntimeError):
    """The base of this package's exceptions."""


class UsageError(MonsoonError, ValueError):
    """A wrong value, shape or flag, or a call out of order."""


class WrongTypeError(UsageError, TypeError):
    """An array or tensor of a type that cannot be used."""


class ClusterError(MonsoonError):
    """The job has failed or was cancelled, or its cluster was lost."""


class WaitTimeoutError(MonsoonError, TimeoutError):
    """A wait reached its deadline. What it waited for goes on."""


class MismatchError(ClusterError):
    """The job's tasks have declared different models, so it has failed."""
