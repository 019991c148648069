"""report.html: a sweep's answers in one file that needs no network and runs no script.

Importing this module loads what rendering needs, so that it can be done ahead of time. The exception is Optuna, which
`importances` loads once there are enough trials.
"""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

import scipy.special  # noqa: F401  # The finalists' intervals would otherwise load it while rendering.

from latebloom.config.differences import flattened
from latebloom.config.overrides import as_yaml
from latebloom.results.formatting import count_trials, format_value, short_key
from latebloom.results.importance import FEWEST_TRIALS, importances
from latebloom.results.leaderboard import front_table, further_cells, further_headings
from latebloom.results.members import describe_model
from latebloom.results.report import charts
from latebloom.results.report.templates import load_template, write_page
from latebloom.results.selection import reproduce_command, select_winner
from latebloom.results.warnings import searched_dimensions
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState

_MOST_TABLE_ROWS = 500
_MOST_EFFECTS = 24
_MOST_EXAMPLES = 3
_MOST_FAILURE_EXAMPLES = 9
_LONGEST_EXAMPLE = 600


@dataclass(frozen=True)
class _Example:
    trial: str
    more: int  # how many other trials ended with the same words
    detail: str


@dataclass(frozen=True)
class _Ending:
    name: str
    count: int
    epochs: int
    examples: list[_Example]
    traceback: str | None


_TEMPLATE = load_template("page.html")


def write_report(state: SweepState) -> str | None:
    """Returns what went wrong, if anything."""
    return write_page(state.folder, lambda: render(state))


def render(state: SweepState) -> str:
    selection = select_winner(state)
    winner = selection.winner
    rows = selection.ranking[:_MOST_TABLE_ROWS]
    baselines = _baselines(state)
    dimensions = searched_dimensions(state)
    importance = importances(selection.ranking, dimensions)
    by_importance = sorted(dimensions, key=lambda dimension: -importance.get(dimension.key, 0))
    return _TEMPLATE.render(
        state=state,
        selection=selection,
        winner=winner,
        trial_counts=count_trials(state),
        facts=_facts(state, winner) if winner else {},
        command=reproduce_command(state, winner) if winner else None,
        configuration=_configuration(winner) if winner else None,
        baselines=baselines,
        beaten_by=[name for name, value in baselines.items() if winner and _beats(state, value, winner)],
        comparison=charts.comparison(state, selection, baselines),
        front_charts=charts.fronts(state, selection),
        front_table=front_table(state, selection.front[:_MOST_TABLE_ROWS]) if selection.front else None,
        further_headings=further_headings(state),
        further_cells=further_cells,
        rows=rows,
        keys=list(dict.fromkeys(key for trial in rows for key in trial.point)),
        leader_colours=charts.leader_colours(selection),
        faint_colour=charts.FAINT,
        curves=charts.curves(state, selection, baselines),
        importance=importance,
        fewest_trials=FEWEST_TRIALS,
        effects=charts.effects(state, selection, by_importance[:_MOST_EFFECTS]),
        progress=charts.progress(state),
        endings=_endings(selection.ranking),
        sweep=json.dumps(state.sweep, indent=1, ensure_ascii=False),
    )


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
    def listed(values: dict[str, Any]) -> str:
        return ", ".join(f"{short_key(key)} {format_value(value)}" for key, value in values.items())

    facts = {
        "Values": listed(winner.point),
        "Test split, the mean of its runs" if winner.members else "Test split": listed(winner.test_metrics),
        "Its model": describe_model(state, winner),
        "Size": f"{winner.parameters:,} parameters" if winner.parameters else None,
        "Checkpoint": state.checkpoint_path(winner, winner.best_checkpoint),
        "MLflow model": state.model_path(winner),
    }
    return {name: text for name, text in facts.items() if text}


def _configuration(trial: TrialState) -> str:
    settings = flattened(trial.params, "params.") | flattened(trial.loop, "loop.")
    return "\n".join(f"{key}: {as_yaml(value)}" for key, value in settings.items())


def _endings(ranking: list[TrialState]) -> list[_Ending]:
    groups: dict[str, list[TrialState]] = {}
    for trial in ranking:
        groups.setdefault(trial.status_label, []).append(trial)
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    return [
        _Ending(
            name=name,
            count=len(trials),
            epochs=sum(trial.epochs for trial in trials),
            examples=_examples(trials),
            traceback=next((trial.traceback for trial in trials if trial.traceback), None),
        )
        for name, trials in largest_first
    ]


def _examples(trials: list[TrialState]) -> list[_Example]:
    """The commonest explanations among trials that ended for one reason."""
    most = _MOST_FAILURE_EXAMPLES if trials[0].status.is_failed else _MOST_EXAMPLES
    first_with = {trial.detail: trial.name for trial in reversed(trials)}
    commonest = Counter(trial.detail for trial in trials).most_common(most)
    return [_Example(first_with[detail], count - 1, detail[:_LONGEST_EXAMPLE]) for detail, count in commonest if detail]
