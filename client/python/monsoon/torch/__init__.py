"""PyTorch on monsoon's servers. One line changes:

optimizer = monsoon.torch.SGD(model.parameters(), lr=0.05, momentum=0.9)
"""

from ..session import rank, workers
from ._job import barrier
from .embedding import Embedding, EmbeddingBag
from .optimizers import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop
from .sampler import TicketSampler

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
    "barrier",
    "rank",
    "workers",
]
