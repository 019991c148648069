"""Columns that vary among the runs of one cell though nobody named them, and so blur or mix its optimum."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from latebloom.config.direction import known_mode
from latebloom.scaling.cell_runs import Rows
from latebloom.scaling.cells import caseless, is_missing, normalize_name
from latebloom.scaling.levels import rows_by_cell
from latebloom.scaling.trial_rows import Source

_COLUMNS_SEEN = 60
_MOST_LABELS = 8  # A condition, such as the data set, has few values.
_REPEAT = re.compile(r"(.*[ /.])?(seed|fold|repeat|replicate|rep)( .*)?")
_BOOKKEEPING = re.compile(
    r"(.*[ /.])?(id|run|trial|state|status|notes?|comments?|date|time|host|node|user|seconds|minutes|hours|runtime"
    r"|duration|best( .*)?|diverged)"
)
_SETTING = re.compile(
    r"(.*[ /.])?(lr|learning rate|wd|weight decay|batch size|bs|dropout|momentum|beta ?[12]|warmup( steps)?|eps)"
)


def is_repeat(title: str) -> bool:
    """Whether it only tells apart the repeats of one setting."""
    return _REPEAT.fullmatch(normalize_name(title)) is not None


def unnamed_warnings(source: Source, named: Collection[int], rows: Rows) -> list[str]:
    sheet = source.sheet
    rows = rows.where(np.isfinite(rows.values[:, 2]))
    cells = rows_by_cell(rows.values[:, 0], rows.values[:, 1])
    mask = np.zeros(sheet.length, bool)
    mask[rows.numbers] = True
    if source.searched is None:
        columns = [n for n in range(min(len(sheet.header), _COLUMNS_SEEN)) if sheet.kept is None or n in sheet.kept]
    else:
        columns = [n for n, title in enumerate(sheet.header) if title in source.searched]
    varied = []
    for column in columns:
        title = sheet.header[column]
        if column in named or not title or is_repeat(title) or sheet.header.count(title) > 1:
            continue
        texts = list(map(caseless, sheet.texts(column, mask)))
        differs = any(len({texts[row] for row in cell}) > 1 for cell in cells)
        if differs and (source.searched is not None or _is_setting(title, texts, cells, rows)):
            varied.append(title)
    if not varied:
        return []
    return [
        f"runs of the same size and data also differ in {', '.join(varied):.300}, which the law takes for noise. "
        f"Name each setting with --param, or choose one value of it, as with --where '{varied[0]:.60}=VALUE'."
    ]


def _is_setting(title: str, texts: Sequence[str], cells: Sequence[np.ndarray], rows: Rows) -> bool:
    name = normalize_name(title)
    if known_mode(title) or _BOOKKEEPING.fullmatch(name):
        return False
    labels = {text for text in texts if not is_missing(text)}
    has_few_values = 2 <= len(labels) <= min(_MOST_LABELS, len(texts) / 3)
    if not has_few_values and not _SETTING.fullmatch(name):
        return False
    groupings = (cells, [np.arange(len(texts))])  # within each cell, or in the whole table
    return not any(_follows(texts, groups, values) for groups in groupings for values in rows.values[:, 3:].T)


def _follows(texts: Sequence[str], cells: Sequence[np.ndarray], values: np.ndarray) -> bool:
    """As the number of steps follows from the batch size. Only values that were tried again can show it."""
    groups = {(number, values[row]) for number, cell in enumerate(cells) for row in cell}
    pairs = {(number, values[row], texts[row]) for number, cell in enumerate(cells) for row in cell}
    return len(pairs) == len(groups) <= len(texts) / 2
