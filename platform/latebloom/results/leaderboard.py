"""A sweep's ranked trials, for a terminal and as data."""

import math
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from latebloom.config.direction import known_mode
from latebloom.config.objectives import PARAMETERS
from latebloom.results.confirmation import Finalist, Interval
from latebloom.results.formatting import count_of, count_trials, make_table, status_note
from latebloom.results.front import values_at_best
from latebloom.results.labels import point_cells
from latebloom.results.members import describe_model, member_interval
from latebloom.results.parameters import summary
from latebloom.results.pretrained import pretrained_lines, pretrained_path
from latebloom.results.progress import time_left
from latebloom.results.selection import Selection, reproduce_command
from latebloom.results.trade_offs import OnFront
from latebloom.storage.progress import read_progress
from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus
from latebloom.storage.tables import trial_row
from latebloom.storage.trial_state import TrialState


def print_leaderboard(
    console: Console, state: SweepState, selection: Selection, top: int, explain: bool = False
) -> None:
    """`explain` adds a sentence on each listed trial that is paused or ended early."""
    listed = selection.ranking[:top]
    heading = f"{state.name} ({state.status}). {count_trials(state)}."
    console.print(" ".join(filter(None, [heading, time_left(read_progress(state))])), style="bold")
    if listed:
        console.print(_trials_table(state, listed), soft_wrap=False)
    if len(selection.ranking) > top:
        console.print(f"and {len(selection.ranking) - top} more; `latebloom status --all` lists them.")
    if note := status_note(state):
        console.print(note)
    if explain:
        for trial in listed:
            if trial.is_infeasible:
                broken = "; ".join(state.goal.broken(values_at_best(trial)))
                console.print(f"{trial.name} infeasible: at epoch {trial.epochs}, {broken}.", style="dim")
            elif trial.detail and trial.status is not TrialStatus.COMPLETED:
                console.print(f"{trial.name} {trial.status_label}: {trial.detail}", style="dim")
    if selection.front:
        console.print()
        console.print("The front holds the trials that no other beats in every objective:")
        console.print(make_table(*front_table(state, selection.front[: max(top, 20)])), soft_wrap=False)
        if len(selection.front) > max(top, 20):
            console.print("The front has more; `latebloom status --all` lists them.")
    if selection.finalists:
        console.print()
        seeds = count_of(len(selection.finalists[0].values), "fresh seed")
        which = "Trials along the front" if selection.front else "The best trials"
        console.print(f"{which} were trained again on {seeds}. Their means put them in order, above too:")
        console.print(_finalists_table(state, selection.finalists), soft_wrap=False)
    console.print()
    console.print(selection.verdict, style="bold")
    for line in winner_facts(state, selection.winner):
        console.print(line)
    for line in summary(state, selection):
        console.print(line)
    for warning in selection.warnings:
        console.print(f"Warning: {warning}", style="yellow")


def _trials_table(state: SweepState, trials: list[TrialState]) -> Table:
    keys = list(dict.fromkeys(key for trial in trials for key in trial.point))
    headings = ["#", "trial", state.metric, *further_headings(state), "best epoch", "epochs", "state"]
    rows = []
    for place, (trial, values) in enumerate(zip(trials, point_cells(trials, keys), strict=True), 1):
        facts = [trial.best_value, *further_cells(state, trial), trial.best_epoch, trial.epochs, trial.status_label]
        rows.append([place, trial.name, *facts, *map(Text, values)])
    return make_table([*headings, *(key.removeprefix("params.") for key in keys)], rows)


def further_headings(state: SweepState) -> list[str]:
    """What a table of trials shows after the metric."""
    return [*(["95% interval"] if state.averaged else []), *state.goal.also_needs]


def further_cells(state: SweepState, trial: TrialState) -> list[Any]:
    metrics = values_at_best(trial) if state.goal.also_needs else {}
    interval = [_span(member_interval(state, trial))] if state.averaged else []
    size = metrics.get(PARAMETERS, trial.parameters)
    cells: dict[str, Any] = {**metrics, PARAMETERS: round(size) if size and math.isfinite(size) else size}
    return [*interval, *map(cells.get, state.goal.also_needs)]


def front_table(state: SweepState, front: list[OnFront]) -> tuple[list[str], list[list[Any]]]:
    """Headings and rows."""
    names = list(state.sweep["objectives"])
    keys = list(dict.fromkeys(key for each in front for key in each.trial.point))
    confirmed = [name for name in names if name != PARAMETERS and any(each.confirmed for each in front)]
    rows = []
    for each, point in zip(front, point_cells([each.trial for each in front], keys), strict=True):
        values = [int(each.values[name]) if name == PARAMETERS else each.values[name] for name in names]
        spans = [_span(each.confirmed.get(name)) for name in confirmed]
        rows.append([each.trial.name, *values, *spans, each.trial.epochs, each.trial.status_label, *map(Text, point)])
    headings = ["front", *names, *(f"{name} on fresh seeds" for name in confirmed), "epochs", "state"]
    return [*headings, *(key.removeprefix("params.") for key in keys)], rows


def _finalists_table(state: SweepState, finalists: list[Finalist]) -> Table:
    rows = []
    for finalist in finalists:
        mean = finalist.interval.mean if finalist.interval else None
        comparison = finalist_standing(finalist, is_leader=finalist is finalists[0])
        rows.append([finalist.trial, mean, _span(finalist.interval), _span(finalist.behind), comparison])
    return make_table(["finalist", f"mean {state.metric}", "95% interval", "behind the first by", ""], rows)


def _span(interval: Interval | None) -> str:
    return f"{interval.low:.4g} to {interval.high:.4g}" if interval else ""


def finalist_standing(finalist: Finalist, is_leader: bool) -> str:
    words = []
    if is_leader:
        words.append("first")
    elif finalist.behind:
        words.append("tie" if finalist.tied else "behind")
    if finalist.diverged:
        words.append(f"diverged on {count_of(finalist.diverged, 'seed')}")
    if finalist.infeasible:
        words.append(f"infeasible on {count_of(finalist.infeasible, 'seed')}")
    if errors := finalist.values.count(None) - finalist.failures:
        words.append(f"an error on {count_of(errors, 'seed')}")
    return ", ".join(words)


def winner_facts(state: SweepState, winner: TrialState | None) -> list[str]:
    lines = [text for text in (state.detail, state.findings) if text]
    if state.sign > 0 and known_mode(state.metric) is None:
        lines.append(f"Lower {state.metric} counts as better (mode: min).")
    baselines = {
        key.split("/")[1]: value for key, value in (state.baselines or {}).items() if key.endswith(f"/{state.metric}")
    }
    if baselines:
        scores = ", ".join(f"{name} {value:.4g}" for name, value in baselines.items())
        lines.append(f"Baselines, {state.metric}: {scores}")
    if winner is None or winner.best_value is None:
        return lines
    if better := [name for name, value in baselines.items() if state.sign * value < state.sign * winner.best_value]:
        lines.append(f"The baseline {' and '.join(better)} beats every trial.")
    if winner.test_metrics:
        scores = ", ".join(f"{name} {value:.5g}" for name, value in winner.test_metrics.items())
        lines.append(f"Test split{', the mean of its runs' if winner.members else ''}: {scores}")
    if model := describe_model(state, winner):
        lines.append(f"Its model is that of {model}.")
    if path := state.checkpoint_path(winner, winner.best_checkpoint):
        lines.append(f"Checkpoint: {path}")
    if path := state.model_path(winner):
        lines.append(f"Model: {path}")
    lines += pretrained_lines(state, winner)
    if state.pausing:
        lines += _own_code_facts(state, winner)
    return lines


def _own_code_facts(state: SweepState, winner: TrialState) -> list[str]:
    lines = [f"Parameters: {winner.params!r:.2000}"]
    if state.sweep.get("command") and (line := winner.model_run.command_line):
        lines.append(f"{winner.model_run.name if winner.members else 'It'} ran as: {line:.2000}")
    if command := reproduce_command(state, winner):
        lines.append(f"To train it alone: {command}")
    if state.has_raised_horizon(winner):
        lines.append(
            f"{winner.name} began under loop.epochs={winner.loop['epochs']}. If its schedule follows the horizon, "
            "a repeat gives other values."
        )
    return lines


def as_data(state: SweepState, selection: Selection) -> dict[str, Any]:
    """For `status --json`."""

    def describe(trial: TrialState) -> dict[str, Any]:
        data = {**trial_row(state, trial), "params": trial.params, "test": trial.test.metrics if trial.test else None}
        if trial.members:
            interval = member_interval(state, trial)
            data |= {"interval": interval and asdict(interval), "members": list(map(describe, trial.members))}
        if state.goal.also_needs or state.goal.constraints:
            data |= {"feasible": trial.best is not None, "metrics": values_at_best(trial)}
        return data

    def on_front(each: OnFront) -> dict[str, Any]:
        confirmed = {name: asdict(interval) for name, interval in each.confirmed.items()}
        return {**describe(each.trial), "objectives": each.values, "confirmed": confirmed}

    winner = selection.winner
    return {
        "name": state.name,
        "status": state.status,
        "metric": state.metric,
        "mode": state.sweep["mode"],
        "verdict": selection.verdict,
        "warnings": selection.warnings,
        "findings": state.findings,
        "best": {**describe(winner), "reproduce": reproduce_command(state, winner)} if winner else None,
        "model": state.model_path(winner) if winner else None,
        "pretrained": pretrained_path(state, winner),
        "finalists": [asdict(finalist) for finalist in selection.finalists],
        "front": list(map(on_front, selection.front)),
        "baselines": state.baselines or {},
        "trials": [describe(trial) for trial in [*selection.ranking, *state.reruns]],
    }
