"""A sweep's standing, for a terminal and as data."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from latebloom.results.selection import Selection, reproduce_command
from latebloom.storage.state import SweepState, TrialState
from latebloom.storage.tables import trial_row


def shown(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
    return text if len(text) <= 40 else text[:39] + "…"


def standing(trial: TrialState) -> str:
    return trial.reason or (trial.state if trial.log else "waiting")


def tally(state: SweepState) -> str:
    counts = Counter(standing(trial) for trial in state.trials.values() if not trial.confirms)
    reruns = len(state.trials) - counts.total()
    said = f"{counts.total()} trial{'s' * (counts.total() != 1)}"
    said += ": " + ", ".join(f"{count} {name}" for name, count in counts.most_common()) if counts else ""
    return said + f"; {reruns} reruns of finalists" * bool(reruns)


def terminal(stderr: bool = False) -> Console:
    """Prints users' text as it is. A log has no width to wrap to."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.width = console.width if console.is_terminal else 400
    return console


def table_of(headings: list[str], rows: list[list[Any]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(Text(heading), overflow="fold")
    for row in rows:
        table.add_row(*(Text(shown(cell)) for cell in row))
    return table


def print_leaderboard(
    console: Console, state: SweepState, selection: Selection, top: int, explain: bool = False
) -> None:
    """`explain` adds a sentence on each listed trial that is paused or ended early."""
    listed = selection.ranking[:top]
    keys = list(dict.fromkeys(key for trial in listed for key in trial.point))
    console.print(f"{state.name} ({state.status}). {tally(state)}.", style="bold")
    rows = [
        [place, t.name, t.best_value, t.best and t.best["epoch"], t.epochs, standing(t), *map(t.point.get, keys)]
        for place, t in enumerate(listed, 1)
    ]
    headings = ["#", "trial", state.metric, "at", "epochs", "state", *(key.removeprefix("params.") for key in keys)]
    console.print(table_of(headings, rows), soft_wrap=False)
    if len(selection.ranking) > top:
        console.print(f"and {len(selection.ranking) - top} more; `latebloom status --all` lists them.")
    for trial in listed if explain else ():
        if trial.detail and trial.reason != "max_epochs":
            console.print(f"{trial.name} {standing(trial)}: {trial.detail}", style="dim")
    if selection.finalists:
        console.print()
        console.print(_finalists(state, selection), soft_wrap=False)
    console.print()
    console.print(selection.sentence, style="bold")
    for line in _facts(state, selection):
        console.print(line)
    for warning in selection.warnings:
        console.print(f"Warning: {warning}", style="yellow")


def _finalists(state: SweepState, selection: Selection) -> Table:
    rows = []
    for finalist in selection.finalists:
        own, gap, failed = finalist.interval, finalist.behind, finalist.values.count(None)
        call = f"failed on {failed} seeds" if failed else "tie" if finalist.tied else "behind" if gap else "leader"
        spans = [span and f"{span.low:.4g} to {span.high:.4g}" for span in (own, gap)]
        rows.append([finalist.trial, own and own.mean, *spans, call])
    return table_of(["finalist", f"mean {state.metric}", "95% interval", "behind the leader by", ""], rows)


def _facts(state: SweepState, selection: Selection) -> list[str]:
    winner = selection.winner
    baselines = {k.split("/")[1]: v for k, v in (state.baselines or {}).items() if k.endswith("/" + state.metric)}
    lines = [state.detail, state.findings or ""]
    if baselines:
        lines.append(f"Baselines, {state.metric}: " + ", ".join(f"{name} {v:.4g}" for name, v in baselines.items()))
    if winner and winner.best_value is not None:
        if better := [name for name, v in baselines.items() if state.sign * v < state.sign * winner.best_value]:
            lines.append(f"The baseline {' and '.join(better)} beats every trial.")
        if winner.test and winner.test["metrics"]:
            lines.append("Test split: " + ", ".join(f"{k} {v:.5g}" for k, v in winner.test["metrics"].items()))
        if path := state.checkpoint_path(winner, winner.best_checkpoint):
            lines.append(f"Checkpoint: {path}")
        if path := state.model_path(winner):
            lines.append(f"Model: {path}")
    return [line for line in lines if line]


def as_data(state: SweepState, selection: Selection) -> dict[str, Any]:
    """For `status --json`. Numbers that are not finite become null."""

    def described(trial: TrialState) -> dict[str, Any]:
        return {**trial_row(state, trial), "params": trial.params, "test": trial.test and trial.test["metrics"]}

    winner, reruns = selection.winner, [trial for trial in state.trials.values() if trial.confirms]
    data = {
        "name": state.name,
        "status": state.status,
        "metric": state.metric,
        "mode": state.sweep["mode"],
        "verdict": selection.sentence,
        "warnings": selection.warnings,
        "findings": state.findings,
        "best": winner and {**described(winner), "reproduce": reproduce_command(state, winner)},
        "model": winner and state.model_path(winner),
        "finalists": [asdict(finalist) for finalist in selection.finalists],
        "baselines": state.baselines or {},
        "trials": [described(trial) for trial in [*selection.ranking, *reruns]],
    }
    return finite(data)


def finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: finite(value) for key, value in data.items()}
    if isinstance(data, list):
        return [finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
