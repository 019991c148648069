"""Searches over code that trains with Lightning."""

from importlib.util import find_spec

if find_spec("lightning") is None:
    raise ModuleNotFoundError('This callback needs Lightning: pip install "latebloom[lightning]"', name="lightning")

from latebloom.integrations.lightning.callback import LatebloomCallback

__all__ = ["LatebloomCallback"]
