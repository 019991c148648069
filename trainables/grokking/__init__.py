"""A transformer that learns a binary operation's table from a fraction of it (Power et al. 2022)."""

from .task import Grokking

__all__ = ["Grokking"]
