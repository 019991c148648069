"""A small transformer language model over text files, for tuning at one size and training at another."""

from .task import Transformer

__all__ = ["Transformer"]
