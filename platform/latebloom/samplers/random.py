"""Random search. Point n is a function of the seed and n, so a resume needs no state."""

import hashlib
from collections.abc import Sequence

from latebloom.config.space import Dimension, Point
from latebloom.samplers.base import Sampler, TrialHistory


class Random(Sampler):
    def sample(self, index: int, fixed: Point, history: Sequence[TrialHistory]) -> Point:
        return self.space.point(lambda dimension: dimension.distribution.at(self._unit(index, dimension)), fixed)

    def _unit(self, index: int, dimension: Dimension) -> float:
        digest = hashlib.blake2b(f"{self.seed}/{index}/{dimension.key}".encode(), digest_size=6).digest()
        return int.from_bytes(digest) / 2**48
