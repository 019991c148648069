"""muP's coordinate check of a sweep: its middle configuration, trained for a few steps at several widths."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from latebloom.config.loop_settings import LoopSettings
from latebloom.config.sweep import Sweep
from latebloom.config.validation import check
from latebloom.errors import InputError, SearchError, Skip
from latebloom.scaling.coord_training import Runs
from latebloom.scaling.coord_verdict import FITTED_WIDTHS, Reading, Verdict, is_close_call, judge
from latebloom.scaling.coord_widths import choose_widths
from latebloom.training.task import overrides
from latebloom.training.weights import listed
from latebloom.worker.task_loading import locate_code, users_traceback

_SEEDS = (3, 9, 27)  # The next is taken for a close call.
_NARROW = 128


@dataclass(frozen=True)
class CoordinateCheck:
    parameter: str  # the one whose values the widths are
    verdict: Verdict
    seeds: int
    rate_factor: float
    device: str
    warnings: list[str]


def check_coordinates(
    sweep: Sweep,
    standard: bool = False,
    widths: Sequence[int] | None = None,
    steps: int = 4,
    seeds: int | None = None,
    on_width: Callable[[int], None] = lambda width: None,
) -> CoordinateCheck:
    reference = locate_code(sweep)
    reference.task_class()
    configuration = sweep.configuration(sweep.space.middle())
    bases = check(LoopSettings, configuration["loop"], "loop").mup
    if not bases:
        raise InputError(
            f"{sweep.name} has no loop.mup, so nothing says what its width is. Add the parameter that sets the width "
            "and its base value, such as `mup: {width: 32}` under loop, or the override 'loop.mup={width: 32}'."
        )
    parameter = next(iter(bases))
    torch.set_num_threads(max(int(sweep.resources.cpus), 1))
    device = "cuda" if sweep.resources.gpus and torch.cuda.is_available() else "cpu"
    with _blaming("while it was being built"):
        task = reference.build()
    with_mup = Runs(task, configuration, bases, steps, device)
    without_mup = replace(with_mup, configuration=configuration | {"loop": configuration["loop"] | {"mup": None}})
    runs = without_mup if standard else with_mup

    # A compiled model would run without the hooks, and TF32 would round the changes away.
    with torch.compiler.set_stance("force_eager"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with _blaming("at a narrow width"):
            widths = choose_widths(without_mup, widths)
        with _blaming(f"at {parameter}={widths[0]}"):
            rate_factor = runs.rate_factor(widths[0])
        readings: list[list[dict[Reading, float]]] = [[] for _ in widths]
        for count in (seeds,) if seeds else _SEEDS:
            for width, done in zip(widths, readings, strict=True):
                on_width(width)
                with _blaming(f"at {parameter}={width}"):
                    done.extend([runs.measure(width, seed, rate_factor) for seed in range(len(done), count)])
            if not (is_close := is_close_call(widths, readings)):
                break
    verdict = judge(widths, readings)

    warnings = [*sweep.warnings.values(), *runs.warnings.values(), *_doubts(verdict)]
    if is_close:
        warnings.append("The verdict is a close call. More --seeds or wider --widths would make it surer.")
    if sweep.resources.gpus and device == "cpu":
        warnings.append("The sweep asks for a GPU and this machine has none, so the check ran on the CPU.")
    if overrides(task, "callbacks"):
        warnings.append("The task's callbacks were not run, so what they do to weights or rates was not checked.")
    return CoordinateCheck(parameter, verdict, count, rate_factor, device, warnings)


@contextmanager
def _blaming(when: str) -> Iterator[None]:
    try:
        yield
    except (InputError, SearchError):
        raise
    except Skip as skip:
        why = str(skip).rstrip(".")
        raise InputError(f"the task skips this configuration {when} ({why}). Give overrides or --widths.") from None
    except (torch.OutOfMemoryError, MemoryError):
        raise InputError(f"memory ran out {when}. Give narrower --widths, or lower batch_size.") from None
    except Exception as error:
        raise SearchError(f"the task failed {when}.\n{users_traceback(error)}") from None


def _doubts(verdict: Verdict) -> Iterator[str]:
    """What weakens a pass."""
    unmoved = [f"{weight} of {layer.name}" for layer in verdict.layers for weight in layer.unmoved]
    if unmoved and verdict.moved:
        yield (
            f"Training {listed(unmoved)} had no measurable effect at any width, so those updates were not checked. "
            "Behind layers that start at zero, more --steps may help."
        )
    shrinking = [layer.name for layer in verdict.layers if layer.shrinks]
    if shrinking and verdict.passed:
        yield (
            f"The updates of {listed(shrinking)} shrink with width, though too slowly to fail. Under muP that happens "
            "with large batches, after a narrow layer, and to queries and keys under SGD. Otherwise, check their rates."
        )
    if len(verdict.widths) < FITTED_WIDTHS or verdict.widths[-1] < _NARROW:
        yield f"Slopes are unsure with under {FITTED_WIDTHS} widths, or none from {_NARROW} up. Give more --widths."
