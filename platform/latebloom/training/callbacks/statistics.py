"""Keeps a trial's numbers in memory."""

import json
from typing import Any, Literal

from latebloom.errors import InputError
from latebloom.training.callbacks.base import Callback
from latebloom.training.events import Evaluation, Pass, Step


def row_of(event: Step | Evaluation) -> dict[str, Any]:
    row = {"epoch": event.epoch, "step": event.step}
    if isinstance(event, Evaluation):
        return {**row, "phase": "evaluation", "seconds": event.seconds, **event.metrics}
    metrics = {f"{event.phase}/{name}": value for name, value in event.metrics.items()}
    return {**row, "phase": event.phase, **metrics}


class Recorder(Callback):
    """A callback that takes a row for each evaluation and, with `per="batch"`, for each batch too."""

    def __init__(self, per: Literal["epoch", "batch"] = "epoch") -> None:
        if per not in ("epoch", "batch"):
            raise InputError(f'per must be "epoch" or "batch", got {per!r}.')
        self.per = per
        self._held: list[dict[str, Any]] = []  # An interrupted evaluation is done again, so its batches wait for it.

    def wants(self, event: str) -> bool:
        return super().wants(event) and (event != "on_batch_end" or self.per == "batch")

    def on_batch_end(self, step: Step) -> None:
        if step.phase == "train":
            self._record(row_of(step))
        else:
            self._held.append(row_of(step))

    def on_eval_end(self, done: Pass) -> None:
        if done.reason == "stop_requested":
            self._held = []

    def on_evaluation(self, evaluation: Evaluation) -> None:
        rows = [*self._held, row_of(evaluation)]
        self._held = []
        for row in rows:
            self._record(row)

    def _record(self, row: dict[str, Any]) -> None:
        raise NotImplementedError


class Statistics(Recorder):
    """`rows` holds a dict for each evaluation, with `epoch`, `step`, `phase` and the metrics. It survives a resume."""

    def __init__(self, per: Literal["epoch", "batch"] = "epoch") -> None:
        super().__init__(per)
        self.rows: list[dict[str, Any]] = []
        self._lines: list[str] = []  # the rows as JSON, so that a checkpoint need not walk them all again

    def _record(self, row: dict[str, Any]) -> None:
        self.rows.append(row)

    def state_dict(self) -> dict[str, Any]:
        self._lines += map(json.dumps, self.rows[len(self._lines) :])
        return {"rows": "\n".join(self._lines)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lines = state["rows"].splitlines()
        self.rows = [json.loads(line) for line in self._lines]
