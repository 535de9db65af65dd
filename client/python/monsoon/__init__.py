"""Train on monsoon's parameter servers. For PyTorch, import `monsoon.torch`."""

from .caffe import Training, features, test, train
from .cluster import Cluster, JobError, JobStatus, LogLine, Node
from .errors import ClusterError, MonsoonError, UsageError, WaitTimeoutError, WrongTypeError

__all__ = [
    "Cluster",
    "ClusterError",
    "JobError",
    "JobStatus",
    "LogLine",
    "MonsoonError",
    "Node",
    "Training",
    "UsageError",
    "WaitTimeoutError",
    "WrongTypeError",
    "features",
    "test",
    "train",
]
