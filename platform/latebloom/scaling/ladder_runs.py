"""What a ladder's finished steps say of its settings, read as `scale transfer` reads it."""

from collections.abc import Sequence
from dataclasses import replace

from latebloom.errors import InputError
from latebloom.scaling.cell_runs import choose_scales, read_rows, searched_runs
from latebloom.scaling.ladder_source import ladder_source
from latebloom.scaling.searched_runs import SearchedRuns
from latebloom.scaling.trial_rows import column_of
from latebloom.storage.ladder import Stage
from latebloom.storage.store import Store


def ladder_runs(root: Store, steps: Sequence[Stage], keys: Sequence[str]) -> SearchedRuns:
    """A cell for each step that has results. `keys` are dotted, as `params.lr`, and name the runs' `params`.

    Raises `InputError` if no step has a result, or no trial has a number for each key.
    """
    source = ladder_source(root, steps)
    if unknown := [key for key in keys if column_of(key) not in source.sheet.header]:
        raise InputError(f"no trial of the ladder's steps has a value of {', '.join(unknown)}.")
    params = {key: source.sheet.find(column_of(key)) for key in keys}
    rows, _ = read_rows(source, list(params.values()), [])
    runs = searched_runs(source, choose_scales(source, params, rows), rows)
    return replace(runs, columns=(*runs.columns[:2], source.metric or runs.columns[2]))
