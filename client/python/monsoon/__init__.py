"""Train on monsoon's parameter servers."""

from .errors import MonsoonError

__all__ = ["MonsoonError"]
