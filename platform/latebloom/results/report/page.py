"""report.html: a sweep's answers in one file that needs no network and runs no script."""

import json
from collections import Counter
from dataclasses import dataclass
from importlib import resources
from typing import Any

from latebloom.config.differences import flattened
from latebloom.results.formatting import count_trials, format_value
from latebloom.results.importance import FEWEST, importances
from latebloom.results.report import FILE, charts
from latebloom.results.selection import reproduce_command, searched_dimensions, select_winner
from latebloom.storage.state import SweepState, TrialState
from latebloom.storage.status import FAILURES

_TABLE_ROWS, _EFFECTS, _EXAMPLES = 500, 24, 3


@dataclass(frozen=True)
class _Ending:
    name: str
    count: int
    epochs: int
    examples: list[tuple[str, int, str]]  # a trial, how many more ended with the same words, and the words
    traceback: str | None


def write_report(state: SweepState) -> str | None:
    """Returns what went wrong, if anything: no search should be lost for its report."""
    try:
        state.folder.write(FILE, render(state).encode(errors="replace"))
    except Exception as error:
        return f"cannot write {state.folder}/{FILE}: {getattr(error, 'strerror', None) or repr(error)}."
    return None


def render(state: SweepState) -> str:
    import jinja2

    selection, suffix = select_winner(state), "/" + state.metric
    winner, dimensions = selection.winner, searched_dimensions(state)
    baselines = {
        key.removeprefix("baseline/").removesuffix(suffix): value
        for key, value in (state.baselines or {}).items()
        if key.endswith(suffix)
    }
    shares = importances(selection.ranking, dimensions)
    by_share = sorted(dimensions, key=lambda dimension: -shares.get(dimension.key, 0))[:_EFFECTS]
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page.filters |= {"shown": format_value, "short_key": lambda key: key.removeprefix("params.")}
    template = page.from_string(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(
        state=state,
        selection=selection,
        winner=winner,
        tally=count_trials(state),
        facts=_facts(state, winner) if winner else {},
        command=winner and reproduce_command(state, winner),
        configuration=winner and _configuration(winner),
        baselines=baselines,
        beaten_by=[name for name, value in baselines.items() if winner and _beats(state, value, winner)],
        standings=charts.standings(state, selection, baselines),
        rows=selection.ranking[:_TABLE_ROWS],
        keys=list(dict.fromkeys(key for trial in selection.ranking[:_TABLE_ROWS] for key in trial.point)),
        leaders=charts.leaders(selection),
        curves=charts.curves(state, selection, baselines),
        shares=shares,
        fewest=FEWEST,
        effects=charts.effects(state, selection, by_share),
        progress=charts.progress(state),
        endings=_endings(selection.ranking),
        sweep=json.dumps(state.sweep, indent=1, ensure_ascii=False),
    )


def _beats(state: SweepState, value: float, winner: TrialState) -> bool:
    return winner.best_value is not None and state.sign * value < state.sign * winner.best_value


def _facts(state: SweepState, winner: TrialState) -> dict[str, Any]:
    def listed(values: dict[str, Any]) -> str:
        return ", ".join(f"{key.removeprefix('params.')} {format_value(value)}" for key, value in values.items())

    facts = {
        "Values": listed(winner.point),
        "Test split": listed(winner.test_metrics),
        "Size": winner.parameters and f"{winner.parameters:,} parameters",
        "Checkpoint": state.checkpoint_path(winner, winner.best_checkpoint),
        "MLflow model": state.model_path(winner),
    }
    return {name: text for name, text in facts.items() if text}


def _configuration(trial: TrialState) -> str:
    settings = flattened(trial.params, "params.") | flattened(trial.loop, "loop.")
    return "\n".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())


def _endings(ranking: list[TrialState]) -> list[_Ending]:
    groups: dict[str, list[TrialState]] = {}
    for trial in ranking:
        groups.setdefault(trial.status_label, []).append(trial)
    endings = []
    for name, trials in sorted(groups.items(), key=lambda group: -len(group[1])):
        first = {trial.detail: trial.name for trial in reversed(trials)}
        common = Counter(trial.detail for trial in trials).most_common(_EXAMPLES * (3 if name in FAILURES else 1))
        examples = [(first[detail], count - 1, detail[:600]) for detail, count in common if detail]
        traceback = next((trial.traceback for trial in trials if trial.traceback), None)
        endings.append(_Ending(name, len(trials), sum(trial.epochs for trial in trials), examples, traceback))
    return endings
