"""Samplers by name. Optuna and SciPy load only for those that need them."""

from latebloom.config.space import Space
from latebloom.errors import InputError, nearest
from latebloom.samplers.base import Sampler
from latebloom.samplers.random import Random
from latebloom.samplers.sobol import Sobol

SAMPLERS = ("random", "grid", "sobol", "tpe")


def make_sampler(name: str, space: Space, seed: int) -> Sampler:
    """A grid's cells reach its sampler as `fixed` values, so a random one fills in whatever is left."""
    if name not in SAMPLERS:
        raise InputError(f'there is no sampler "{name}". {nearest(name, SAMPLERS)}')
    if name == "tpe":
        from latebloom.samplers.tpe import Tpe

        return Tpe(space, seed)
    if name == "sobol":
        return Sobol(space, seed)
    if name in ("random", "grid"):
        return Random(space, seed)
    raise NotImplementedError(f'"{name}" is in SAMPLERS, and make_sampler has no branch for it.')
