"""Each tensor's norm, apart from an evaluation's other metrics. A model has hundreds, so they are held as arrays."""

import base64
import json
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from latebloom.storage.events import Evaluated, Event, decode_event, encode_event

_PREFIX = "weight_norm/"
_TOTAL = "weight_norm/total"


@dataclass(frozen=True, slots=True)
class WeightNorms:
    names: tuple[str, ...]  # of the metrics
    values: bytes  # little-endian doubles

    def as_metrics(self) -> dict[str, float]:
        return dict(zip(self.names, struct.unpack(f"<{len(self.names)}d", self.values), strict=True))


def split_norms(metrics: Mapping[str, float], keep: str = "") -> tuple[dict[str, float], WeightNorms]:
    """The other metrics, with the one named `keep`, and the tensors' norms."""
    other_names, norm_names = _split_names(tuple(metrics), keep)
    values = struct.pack(f"<{len(norm_names)}d", *map(metrics.__getitem__, norm_names))
    return {name: metrics[name] for name in other_names}, WeightNorms(norm_names, values)


@lru_cache(maxsize=128)
def _split_names(names: tuple[str, ...], keep: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Cached and interned, so that evaluations share their names."""
    others: list[str] = []
    norms: list[str] = []
    for name in names:
        is_norm = name.startswith(_PREFIX) and name not in (_TOTAL, keep)
        (norms if is_norm else others).append(sys.intern(str(name)))
    return tuple(others), tuple(norms)


class NormPacking:
    """Events as the record's lines, in which a trial's norms are named once. Give it the lines in their order."""

    def __init__(self) -> None:
        self._names: dict[str, tuple[str, ...]] = {}  # the last given, by trial

    def encode(self, event: Event) -> str:
        if not isinstance(event, Evaluated):
            return encode_event(event)
        others, norms = split_norms(event.metrics)
        if not norms.names:
            return encode_event(event)
        stored = json.loads(encode_event(replace(event, metrics=others)))
        if self._names.get(event.trial) != norms.names:
            self._names[event.trial] = norms.names
            stored["norm_names"] = norms.names
        stored["norms"] = base64.b64encode(norms.values).decode()
        return json.dumps(stored)

    def decode(self, stored: dict[str, Any]) -> Event:
        """Raises ValueError, as `decode_event` does."""
        if "norms" not in stored:
            return decode_event(stored)
        fields = dict(stored)
        try:
            if "norm_names" in fields:
                self._names[fields["trial"]] = tuple(map(sys.intern, fields.pop("norm_names")))
            norms = WeightNorms(self._names[fields["trial"]], base64.b64decode(fields.pop("norms"), validate=True))
            fields["metrics"] = fields["metrics"] | norms.as_metrics()
        except (KeyError, TypeError, struct.error):
            raise ValueError("its norms do not match their names") from None
        return decode_event(fields)
