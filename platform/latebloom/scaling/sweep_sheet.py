"""A sweep's two tables as one sheet, with a row for each trial."""

from itertools import compress
from typing import Any

import numpy as np

from latebloom.errors import InputError
from latebloom.scaling.sheet import Sheet
from latebloom.storage.parquet_table import ParquetTable
from latebloom.storage.record_files import FOLDER
from latebloom.storage.state import read_state
from latebloom.storage.status import FAILURES
from latebloom.storage.store import Store

SWEEP_COLUMNS = ("parameters", "samples", "best_value")  # size, data and loss, unless the user names others
_LAST_SAMPLES = "last_samples"
_NO_SETTINGS = ("loop/seed", "params/seed", "loop/steps_per_epoch", "loop/max_steps")
_FACTS = ("trial", "state", "reason", "best_epoch", "confirms")


def sweep_sheet(folder: Store, loss: str) -> Sheet:
    """Each trial is joined with its best evaluation, so that a loss has the samples seen when it was taken."""
    if loss == "best_value" and folder.names(FOLDER):
        root, _, name = folder.location.rpartition("/")
        if (state := read_state(Store(root or "/"), name)).sign < 0:
            raise InputError(f"{name} maximises {state.metric}, which is no loss. Name one, such as --loss val/loss.")
    trials = _table(folder, "trials.parquet")
    metrics = _table(folder, "metrics.parquet")
    facts = trials.records(_FACTS, range(trials.length))
    means = trials.column("member_of") if "member_of" in trials.names else [None] * len(facts)
    is_searched = [trial["confirms"] is None and mean is None for trial, mean in zip(facts, means, strict=True)]
    has_result = [trial["reason"] not in FAILURES and bool(trial["best_epoch"]) for trial in facts]
    is_usable = list(map(all, zip(is_searched, has_result, strict=True)))
    usable = list(compress(facts, is_usable))
    if not usable:
        raise InputError(f"the sweep in {folder} has no trial with a result. Run it first.")
    best_evaluations = {(trial["trial"], trial["best_epoch"]): row for row, trial in enumerate(usable)}
    header = list(dict.fromkeys([*trials.names, *metrics.names, _LAST_SAMPLES]))
    in_trials = set(trials.names) - {"samples"}  # which counts up to the last evaluation there
    in_metrics = set(metrics.names)
    evaluations = zip(metrics.column("trial"), metrics.column("epoch"), strict=True)
    joined = {number: best_evaluations[key] for number, key in enumerate(evaluations) if key in best_evaluations}

    def column(index: int) -> list[Any]:
        title = header[index]
        if title == _LAST_SAMPLES:
            return list(compress(trials.column("samples"), is_usable))
        cells = list(compress(trials.column(title), is_usable)) if title in in_trials else [None] * len(usable)
        if title in in_metrics:
            for number, cell in enumerate(metrics.column(title)):
                if number in joined:
                    cells[joined[number]] = cell
        return cells

    sheet = Sheet(str(folder), header, len(usable), column, place=lambda row: f"trial {usable[row]['trial']}")
    searched = sum(is_searched)
    if len(usable) < searched:
        sheet.notes.append(f"left out {searched - len(usable)} of {searched} trials: failed, or without a result.")
    if unfinished := sum(t["state"] != "ended" or t["reason"] in ("pruned", "interrupted") for t in usable):
        sheet.notes.append(
            f"{unfinished} of the sweep's trials stopped partway through their schedule, which overstates the loss "
            "for their data. Run the sweep with scheduler: none, or choose with --where reason=max_epochs."
        )
    return sheet


def mixed_settings(sheet: Sheet, size: int, data: int, rows: np.ndarray) -> list[str]:
    """A warning, if runs of one size and one schedule differ in their settings."""
    if sheet.header[data] == "samples":
        data = sheet.find(_LAST_SAMPLES)
    cells = list(zip(sheet.texts(size, rows), sheet.texts(data, rows), strict=True))
    mixed = [
        title
        for column, title in enumerate(sheet.header)
        if title.startswith(("params/", "loop/"))
        and title not in _NO_SETTINGS
        and len(set(zip(cells, sheet.texts(column, rows), strict=True))) > len(set(cells))
    ]
    if not mixed:
        return []
    return [
        f"runs of the same size and data differ in {', '.join(mixed):.200}, and the law is fitted to the poor ones "
        "too. Give --best to take the best of each."
    ]


def _table(folder: Store, name: str) -> ParquetTable:
    try:
        return ParquetTable(folder.read(name), f"{folder}/{name}")
    except OSError as error:
        raise InputError(
            f"cannot read {folder}/{name}: {error.strerror or error}. A sweep needs both its trials.parquet and its "
            "metrics.parquet; `latebloom sync` writes them."
        ) from None
