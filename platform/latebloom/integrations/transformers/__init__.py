"""Searches over code that trains with the Trainer of Hugging Face Transformers."""

from importlib.util import find_spec

if find_spec("transformers") is None or find_spec("accelerate") is None:
    raise ModuleNotFoundError(
        'This callback needs Transformers and accelerate: pip install "latebloom[transformers]"', name="transformers"
    )

from latebloom.integrations.transformers.callback import LatebloomCallback

__all__ = ["LatebloomCallback"]
