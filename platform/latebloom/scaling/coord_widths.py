"""Which widths the coordinate check tries, and whether they fit in memory."""

import math
from collections.abc import Sequence
from contextlib import closing

import psutil
import torch
from torch.nn.parameter import is_lazy

from latebloom.errors import InputError
from latebloom.scaling.coord_training import Runs
from latebloom.scaling.coord_verdict import FITTED_WIDTHS

MOST_WIDTHS = 12
_DEFAULT_RANGE = 16
_LEAST_WIDEST = 256  # Narrower models are too far from the limit to be judged by.
_SLOW_ON_A_CPU = 100e6  # parameters
_BYTES_A_PARAMETER = 24  # its value now and at the start, its gradient, Adam's two means, and a working copy


def choose_widths(runs: Runs, given: Sequence[int] | None) -> list[int]:
    """`runs` must be without muP, whose own models at other widths are of no use here."""
    widths = sorted(set(given)) if given else _doublings(runs.base)
    _check_given(runs, widths)
    counts = _parameter_counts(runs, widths)
    free = torch.cuda.mem_get_info()[0] if runs.device == "cuda" else psutil.virtual_memory().available
    too_large = [width for width in widths if counts[width] * _BYTES_A_PARAMETER > free]
    if too_large and (given or len(widths) - len(too_large) < FITTED_WIDTHS):
        width = too_large[0]
        raise InputError(
            f"at width {width:,} the model has about {counts[width]:.2g} parameters, and the check needs "
            f"{counts[width] * _BYTES_A_PARAMETER / 1e9:,.1f} GB for them, with {free / 1e9:,.1f} GB free. Give three "
            "narrower --widths, which may be below the base, or make the model shallower with an override."
        )
    if given:
        return widths
    slow = [width for width in widths[FITTED_WIDTHS:] if runs.device == "cpu" and counts[width] > _SLOW_ON_A_CPU]
    left_out = sorted({*too_large, *slow})
    if left_out:
        width = left_out[0]
        why = "would not fit in memory" if width in too_large else "would be slow on a CPU. --widths can ask for it"
        runs.warnings["left_out"] = (
            f"Widths from {width:,} up are left out: a model of about {counts[width]:.2g} parameters {why}."
        )
    return [width for width in widths if width not in left_out]


def _doublings(base: int) -> list[int]:
    widths = [base]
    while widths[-1] < max(_DEFAULT_RANGE * base, _LEAST_WIDEST):
        widths.append(2 * widths[-1])
    return widths


def _check_given(runs: Runs, widths: Sequence[int]) -> None:
    example = ",".join(str(runs.base * factor) for factor in (1, 4, 16))
    if not 2 <= len(widths) <= MOST_WIDTHS or widths[-1] < 2 * widths[0]:
        raise InputError(
            f"--widths needs 2 to {MOST_WIDTHS} widths, the widest at least twice the narrowest. Try {example}."
        )
    for width in widths:
        for name, base in runs.bases.items():
            if base * width % runs.base:
                raise InputError(
                    f"--widths: at {width}, {name} would be {base * width / runs.base:g} to keep in proportion. "
                    f"Use multiples of the base, such as {example}."
                )


def _parameter_counts(runs: Runs, widths: Sequence[int]) -> dict[int, float]:
    """Estimated from two narrow models, as each tensor's size is a power of the width."""
    narrow = min(widths[0], runs.base)
    first, second = (_tensor_sizes(runs, width) for width in (narrow, 2 * narrow))
    if first == second and all(first.values()):
        raise InputError(
            f"no weight of the model changes its size between {next(iter(runs.bases))}={narrow} and {2 * narrow}. "
            "In loop.mup, name the parameter that sets the width."
        )
    powers = {name: math.log2(second.get(name, size) / size) for name, size in first.items() if size}
    return {width: sum(first[name] * (width / narrow) ** power for name, power in powers.items()) for width in widths}


def _tensor_sizes(runs: Runs, width: int) -> dict[str, int]:
    with closing(runs.learner(width)) as learner:
        return {name: 0 if is_lazy(weight) else weight.numel() for name, weight in learner.model.named_parameters()}
