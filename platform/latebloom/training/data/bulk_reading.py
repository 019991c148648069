"""Whether a dataset's `__getitems__` can stand in for many calls of its `__getitem__`."""

from typing import Any

from torch.utils.data import StackDataset, Subset

from latebloom.training import rng


def reads_in_bulk(dataset: Any) -> bool:
    if not _has_bulk_method(dataset):
        return False
    try:
        with rng.fork():
            samples = dataset.__getitems__([0])
    except Exception:  # If the data is at fault, reading it sample by sample says so.
        return False
    # Some return a finished batch, for a DataLoader that does not collate.
    return isinstance(samples, list) and len(samples) == 1


def _has_bulk_method(dataset: Any) -> bool:
    """One that a wrapper forwards, or that is inherited from above `__getitem__`, would skip that method's work."""
    for cls in type(dataset).__mro__:
        if cls is Subset:
            return reads_in_bulk(dataset.dataset)
        if cls is StackDataset:
            stacked = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
            offering = [part for part in stacked if hasattr(part, "__getitems__")]
            return bool(offering) and all(map(reads_in_bulk, offering))
        if "__getitems__" in vars(cls):
            return True
        if "__getitem__" in vars(cls):
            return False
    return False
