"""Schedulers and samplers by name. Ray, Optuna and SciPy load only for those that need them."""

from ..errors import InputError, nearest
from ..policy.promote import Promote
from ..policy.sampler import Random, Sampler, Sobol
from ..policy.scheduler import RunToEnd, Scheduler
from ..sweep.space import Space

SCHEDULERS = ("promote", "asha", "median", "none")
SAMPLERS = ("random", "grid", "sobol", "tpe")


def make_scheduler(name: str, epochs: int, grace: int | None = None, factor: float | None = None) -> Scheduler:
    """`grace` and `factor` left as None take the scheduler's own defaults."""
    if name not in SCHEDULERS:
        raise InputError(f'there is no scheduler "{name}". {nearest(name, SCHEDULERS)}')
    if grace is not None and grace < 1:
        raise InputError(f"grace must be at least 1 epoch, got {grace}.")
    if factor is not None and not 1 < factor < float("inf"):
        raise InputError(f"factor must be a number above 1, got {factor:g}. Try 2 or 4.")
    if name == "promote":
        return Promote(epochs, grace, factor)
    if name == "none":
        return RunToEnd(epochs)
    from ..cluster.schedulers import Asha, Median

    return Asha(epochs, grace, factor) if name == "asha" else Median(epochs, grace)


def make_sampler(name: str, space: Space, seed: int) -> Sampler:
    """A grid's cells reach its sampler as `fixed` values, so a random one fills in whatever is left."""
    if name not in SAMPLERS:
        raise InputError(f'there is no sampler "{name}". {nearest(name, SAMPLERS)}')
    if name == "tpe":
        from ..policy.tpe import Tpe

        return Tpe(space, seed)
    return Sobol(space, seed) if name == "sobol" else Random(space, seed)
