"""PyTorch on monsoon. One line makes a script for one process into a worker:

model, optimizer, loader, scheduler = monsoon.torch.prepare(model, optimizer, loader, scheduler)
"""

from ..session import rank, workers
from ._charts import log
from ._job import forget_torchrun
from ._prepare import no_sync, prepare
from .collectives import all_gather, all_reduce, barrier, broadcast, is_main, iteration
from .embedding import Embedding, EmbeddingBag
from .optimizers import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop
from .sampler import TicketSampler

forget_torchrun()
del forget_torchrun

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Embedding",
    "EmbeddingBag",
    "Optimizer",
    "RMSprop",
    "TicketSampler",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "is_main",
    "iteration",
    "log",
    "no_sync",
    "prepare",
    "rank",
    "workers",
]
