"""PyTorch on monsoon. One line makes a script for one process into a worker:

model, optimizer, loader, scheduler = monsoon.torch.prepare(model, optimizer, loader, scheduler)
"""

from ..session import rank, workers
from ._charts import log
from ._job import forget_torchrun
from ._prepare import no_sync, prepare
from .collectives import all_gather, all_reduce, barrier, broadcast, is_main, iteration
from .embedding import Embedding, EmbeddingBag, to_torch
from .optimizers import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop
from .sampler import TicketSampler
from .serving import serve
from .tables.collection import EmbeddingCollection
from .tables.files import load_tables, save_tables

forget_torchrun()
del forget_torchrun

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Optimizer",
    "RMSprop",
    "TicketSampler",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "is_main",
    "iteration",
    "load_tables",
    "log",
    "no_sync",
    "prepare",
    "rank",
    "save_tables",
    "serve",
    "to_torch",
    "workers",
]
