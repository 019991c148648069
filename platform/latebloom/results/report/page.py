"""report.html: a sweep's answers in one file that needs no network.

Importing this module loads what rendering needs, so that it can be done ahead of time.
"""

import json
from itertools import pairwise
from typing import Any

import numpy.random  # noqa: F401  # As with the next, rendering would otherwise load it.
import scipy.special  # noqa: F401

from latebloom.config.differences import flattened
from latebloom.config.overrides import as_yaml
from latebloom.results.formatting import describe_status, format_value, short_key, status_note, winner_word
from latebloom.results.importance import compared_trials
from latebloom.results.labels import point_cells
from latebloom.results.leaderboard import finalist_standing, front_table, further_cells, further_headings
from latebloom.results.members import describe_model
from latebloom.results.parameters import best_trials, findings, widening
from latebloom.results.progress import spending, time_left
from latebloom.results.report import charts, curves, marks, parameter_charts
from latebloom.results.report.endings import endings, errors
from latebloom.results.report.live import Live
from latebloom.results.report.templates import load_template, write_page
from latebloom.results.selection import Selection, reproduce_command, select_winner
from latebloom.results.tried_space import changed_ranges
from latebloom.storage.events import TrialPaused
from latebloom.storage.progress import read_progress
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState

_MOST_TABLE_ROWS = 500
_MOST_PARAMETERS = 24
_MOST_TRAINING = 12
_MOST_ERRORS = 20
_LONGEST_WINNERS_VALUE = 200
_COLOURS = {
    "winner": marks.WINNER,
    "best": marks.BLUE,
    "better": parameter_charts.BETTER_HALF,
    "worse": parameter_charts.WORSE_HALF,
    "failed": marks.RED,
    "others": marks.GREY,
    "band": marks.BAND,
    "faint": marks.FAINT,
}

_TEMPLATE = load_template("page.html")


def write_report(state: SweepState, rewritten_within: float | None = None) -> str | None:
    """Returns what went wrong, if anything."""
    return write_page(state.folder, lambda: render(state, rewritten_within))


def render(state: SweepState, rewritten_within: float | None = None) -> str:
    """The page of a running search says when it was written, and reloads itself. Any other follows from the record."""
    selection = select_winner(state)
    baselines = _baselines(state)
    return _TEMPLATE.render(
        title=state.name,
        live=Live(rewritten_within) if state.status == "running" else None,
        state=state,
        selection=selection,
        colours=_COLOURS,
        leader_colours=marks.leader_colours(selection),
        baselines=baselines,
        **_progress(state),
        **_winner(state, selection.winner, baselines),
        **_ranking(state, selection, baselines),
        **_parameters(state, selection),
        curves=curves.curves(state, selection, baselines),
        progress=curves.progress(state),
        epochs_in_full=sum(len(trial.runs) for trial in selection.ranking) * int(state.sweep["loop"]["epochs"]),
        endings=endings(selection.ranking),
        errors=errors(state),
        most_errors=_MOST_ERRORS,
        sweep=json.dumps(state.sweep, indent=1, ensure_ascii=False),
    )


def _progress(state: SweepState) -> dict[str, Any]:
    progress = read_progress(state)
    return {
        "status": describe_status(state),
        "status_note": status_note(state),
        "time_left": time_left(progress),
        "spending": spending(state, progress),
        "training": state.training,
        "most_training": _MOST_TRAINING,
    }


def _winner(state: SweepState, winner: TrialState | None, baselines: dict[str, float]) -> dict[str, Any]:
    return {
        "winner": winner,
        "winner_word": winner_word(state),
        "facts": _facts(state, winner) if winner else {},
        "command": reproduce_command(state, winner) if winner else None,
        "configuration": _configuration(winner) if winner else None,
        "beaten_by": [name for name, value in baselines.items() if winner and _beats(state, value, winner)],
    }


def _ranking(state: SweepState, selection: Selection, baselines: dict[str, float]) -> dict[str, Any]:
    trials = selection.ranking[:_MOST_TABLE_ROWS]
    keys = list(dict.fromkeys(key for trial in trials for key in trial.point))
    return {
        "comparison": charts.comparison(state, selection, baselines),
        "folds": charts.folds(state, selection),
        "front_charts": charts.fronts(state, selection),
        "front_table": front_table(state, selection.front[:_MOST_TABLE_ROWS]) if selection.front else None,
        "further_headings": further_headings(state),
        "further_cells": further_cells,
        "finalist_standing": finalist_standing,
        "rows": list(zip(trials, point_cells(trials, keys), strict=True)),
        "keys": keys,
    }


def _parameters(state: SweepState, selection: Selection) -> dict[str, Any]:
    found = findings(state, selection)
    shown = found[:_MOST_PARAMETERS]
    pair = parameter_charts.leading_pair(selection, shown)
    changes = [
        f"After trial {before}: {short_key(change)}."
        for (_, old), (before, new) in pairwise(state.spaces.items())
        for change in changed_ranges(old, new)
    ]
    return {
        "findings": list(zip(shown, parameter_charts.effects(state, selection, shown), strict=True)),
        "widening": widening(state, found),
        "has_failures": any(trial.status.is_failed for trial in selection.ranking),
        "has_cut_short": any(trial.was_cut_short for trial in selection.ranking),
        "has_pauses": any(isinstance(event, TrialPaused) for trial in selection.ranking for event in trial.log),
        "unshown_findings": len(found) - len(shown),
        "best_count": len(best_trials(selection.by_value)),
        "compared_count": len(compared_trials(selection.ranking)),
        "is_guided": state.sweep["search"].get("sampler") not in ("random", "sobol", "grid"),
        "pair": pair,
        "pair_chart": parameter_charts.pair(selection, *pair) if pair else None,
        "changes": changes,
        "change_charts": parameter_charts.changed_ranges(state, selection, [each.dimension for each in found]),
    }


def _baselines(state: SweepState) -> dict[str, float]:
    """Each baseline's value of the sweep's metric."""
    suffix = "/" + state.metric
    return {
        key.removeprefix("baseline/").removesuffix(suffix): value
        for key, value in (state.baselines or {}).items()
        if key.endswith(suffix)
    }


def _beats(state: SweepState, value: float, winner: TrialState) -> bool:
    return winner.best_value is not None and state.sign * value < state.sign * winner.best_value


def _facts(state: SweepState, winner: TrialState) -> dict[str, str]:
    (values,) = point_cells([winner], winner.point, _LONGEST_WINNERS_VALUE)
    tested = ", ".join(f"{name} {format_value(value)}" for name, value in winner.test_metrics.items())
    facts = {
        "Values": ", ".join(f"{short_key(key)} {value}" for key, value in zip(winner.point, values, strict=True)),
        "Test split, the mean of its runs" if winner.members else "Test split": tested,
        "Its model": describe_model(state, winner),
        "Size": f"{winner.parameters:,} parameters" if winner.parameters else None,
        "Checkpoint": state.checkpoint_path(winner, winner.best_checkpoint),
        "MLflow model": state.model_path(winner),
    }
    return {name: text for name, text in facts.items() if text}


def _configuration(trial: TrialState) -> str:
    settings = flattened(trial.params, "params.") | flattened(trial.loop, "loop.")
    return "\n".join(f"{key}: {as_yaml(value)}" for key, value in settings.items())
