"""W&B's `early_terminate` as a scheduler and a horizon."""

from collections.abc import Mapping
from typing import Any

from latebloom.errors import SettingError
from latebloom.integrations.wandb.source import Source, as_number

_KEY = "early_terminate"
_DEFAULT_ETA = 3


def convert_early_terminate(source: Source) -> tuple[dict[str, Any], int | None]:
    """Keys for `search`, and `loop.epochs` if the file tells it."""
    given = source.get(_KEY)
    if given is None:
        return {"scheduler": "none"}, None
    if not isinstance(given, Mapping) or given.get("type") != "hyperband":
        source.note(_KEY, "is left out, as its type is not hyperband. Every trial runs to its end.")
        return {"scheduler": "none"}, None
    for extra in sorted(given.keys() - {"type", "min_iter", "max_iter", "s", "eta"}):
        source.note(f"{_KEY}.{extra}", "is left out, as asha has no such setting.")

    eta = as_number(given.get("eta", _DEFAULT_ETA), f"{_KEY}.eta")
    if eta <= 1:
        raise SettingError(f"{_KEY}.eta", f"needs a number above 1, got {eta!r:.80}. Try 3.")
    first, horizon, bands = (_count(given, name) for name in ("min_iter", "max_iter", "s"))
    if horizon and bands:
        if first:
            source.note(f"{_KEY}.min_iter", "is left out, as W&B goes by max_iter and s where it has them.")
        first = _first_band(horizon, bands, eta)
    elif bands:
        source.note(f"{_KEY}.s", "is left out, as it counts only with max_iter.")
    first = first or 1

    rule = f"hyperband became asha, which keeps the best 1 in {eta:g}, first at logged value {first} of the metric."
    if horizon:
        source.note(
            _KEY,
            f"{rule} max_iter became loop.epochs, so a script is stopped once it has logged the metric {horizon} "
            "times, and its best value counts. W&B lets it go on, and takes the last. "
            "Raise loop.epochs if it logs more.",
        )
    else:
        source.note(
            _KEY,
            f"{rule} But nothing is pruned until you set loop.epochs to the number of times that the script logs "
            "the metric, which this file does not say. A trial's best value then counts, not its last.",
        )
    return {"scheduler": "asha", "grace": first, "factor": eta}, horizon


def _first_band(horizon: int, bands: int, eta: float) -> int:
    """W&B divides max_iter by eta for each band, for as long as that leaves an iteration."""
    band = float(horizon)
    for _ in range(min(bands, 1000)):
        if band / eta >= 1:
            band /= eta
    return int(band)


def _count(given: Mapping[str, Any], name: str) -> int | None:
    if given.get(name) is None:
        return None
    value = as_number(given[name], f"{_KEY}.{name}")
    if not 1 <= value <= 1e7 or value % 1:
        raise SettingError(f"{_KEY}.{name}", f"needs a whole number from 1 to 10,000,000, got {value!r:.80}.")
    return int(value)
