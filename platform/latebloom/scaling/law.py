"""`lb.fit_scaling_law`: which runs a scaling law is fitted to, and which law they can determine."""

import os
from collections.abc import Sequence
from typing import Any

from latebloom.errors import InputError
from latebloom.scaling.best_runs import read_best_runs
from latebloom.scaling.line_fit import fit_line
from latebloom.scaling.runs import read_runs
from latebloom.scaling.sources import sweep_folder
from latebloom.scaling.two_term_law import Forecast, Prediction, ScalingLaw, design_problem, fit_runs
from latebloom.storage.ladder import is_ladder

__all__ = ["Forecast", "Prediction", "ScalingLaw", "fit_scaling_law"]  # Stored pickles look for the classes here.


def fit_scaling_law(
    table: Any,
    size: str | None = None,
    data: str | None = None,
    loss: str | None = None,
    *,
    where: str | Sequence[str] = (),
    dir: str | os.PathLike[str] = "runs",
    decimal: str | None = None,
    best: bool = False,
) -> ScalingLaw:
    """Fit L = E + A / size^alpha + B / data^beta, by summed Huber loss on log L.

    `table` is a CSV or Parquet file, a sweep or a ladder (its name in `dir`, or its folder), a DataFrame, a dict of
    columns or a list of dicts. `size`, `data` and `loss` name columns, and a sweep needs none of them. `where` holds
    conditions such as "params<1e9". Raises `InputError` for runs that cannot determine the law.

    With `best`, and for a ladder, only the best run of each size and amount of data counts. If those cannot give size
    and data a term each, the law is L = E + A / (size * data)^gamma, which holds only along their line.
    """
    folder = sweep_folder(table, os.fspath(dir))
    of_ladder = folder is not None and is_ladder(folder)
    if not best and not of_ladder:
        return fit_runs(read_runs(table, (size, data, loss), where, os.fspath(dir), decimal))
    read = read_best_runs(table, (size, data, loss), where, os.fspath(dir), decimal)
    if design_problem(read.kept, read.columns):
        return fit_line(read, "A term for each takes at least three sizes on three amounts of data.")
    try:
        if read.is_maximised or (read.kept[:, 2] <= 0).any() or (read.larger[:, 2] <= 0).any():
            raise InputError(
                f"the law with two terms needs a loss above 0 of which less is better, and {read.columns[2]} is "
                "none. Name one, such as --loss val/loss."
            )
        return fit_runs(read)
    except InputError as error:
        if not of_ladder:
            raise
        return fit_line(read, f"They have no term each, because {error}")
