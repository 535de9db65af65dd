"""Train on monsoon's parameter servers. For PyTorch, import `monsoon.torch`."""

from .arrays import Pull, Table, Tensor
from .caffe import Training, features, test, train
from .cluster import Cluster, JobError, JobStatus, LogLine, Node
from .errors import (
    ClusterError,
    MismatchError,
    MonsoonError,
    UsageError,
    WaitTimeoutError,
    WrongTypeError,
)
from .reader import Changes, Reader
from .session import Group, Session, rank, workers

__all__ = [
    "Changes",
    "Cluster",
    "ClusterError",
    "Group",
    "JobError",
    "JobStatus",
    "LogLine",
    "MismatchError",
    "MonsoonError",
    "Node",
    "Pull",
    "Reader",
    "Session",
    "Table",
    "Tensor",
    "Training",
    "UsageError",
    "WaitTimeoutError",
    "WrongTypeError",
    "features",
    "rank",
    "test",
    "train",
    "workers",
]
