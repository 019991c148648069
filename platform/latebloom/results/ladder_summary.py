"""A ladder's steps and target, for a terminal and as data."""

from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.text import Text

from latebloom.config.ladder import TRAINING_SECTIONS, section_of
from latebloom.results.formatting import format_duration, format_value, make_table, short_key
from latebloom.results.ladder import LadderState, StageResult
from latebloom.results.leaderboard import as_data, winner_facts
from latebloom.storage.ladder import LadderRecord, Setting, Stage


def describe_values(stage: Stage) -> str:
    """Such as "width=32, loop.steps_per_epoch=100"."""
    values = {key: value for key, value in stage.values.items() if section_of(key) in TRAINING_SECTIONS}
    return ", ".join(f"{short_key(key)}={format_value(value)}" for key, value in values.items()) or "the sweep as it is"


def describe_setting(key: str, setting: Setting) -> str:
    named = f"{short_key(key)} {format_value(setting.value)}"
    if setting.low is None or setting.high is None:
        return f"{named}, the nearest step's best ({str(setting.reused).rstrip('.')})"
    return f"{named} (95% interval {setting.low:.3g} to {setting.high:.3g})"


def scale_headings(record: LadderRecord) -> list[str]:
    return [unit if unit in ("parameters", "samples") else role for role, unit in _units(record)]


def scale_cells(record: LadderRecord, stage: Stage) -> list[str]:
    amounts = [(stage.size if role == "size" else stage.data) or 0 for role, _ in _units(record)]
    return [f"{amount:,.0f}" if amount >= 1000 else f"{amount:g}" for amount in amounts]


def _units(record: LadderRecord) -> list[tuple[str, str]]:
    units = [("size", record.size_unit), ("data", record.data_unit)]
    return [(role, unit) for role, unit in units if unit != "constant" and record.steps[0].size is not None]


def stages_table(ladder: LadderState) -> tuple[list[str], list[list[str]]]:
    """Headings and rows. For each searched key, the value that was predicted stands beside the best one."""
    keys = list(dict.fromkeys(key for each in ladder.steps if each.winner for key in each.winner.point))
    headings = ["", "sweep", "sets", *scale_headings(ladder.record), "state", "trials", "worker time", ladder.metric]
    for key in keys:
        headings += [f"predicted {short_key(key)}", f"best {short_key(key)}"]
    rows = []
    for each in ladder.stages:
        stage = each.stage
        row = [ladder.title(each), stage.sweep, describe_values(stage), *scale_cells(ladder.record, stage), each.status]
        if each.state:
            best = "" if each.best_value is None else f"{each.best_value:.5g}"
            row += [str(len(each.state.searched_trials)), format_duration(each.worker_seconds), best]
            for key in keys:
                predicted = stage.settings[key].value if key in stage.settings else None
                row += [format_value(predicted), format_value(each.winner.point.get(key) if each.winner else None)]
        rows.append(row + [""] * (len(headings) - len(row)))
    return headings, rows


def target_settings(ladder: LadderState) -> list[str]:
    settings = ladder.target.stage.settings if ladder.target else {}
    return [f"The target has {describe_setting(key, setting)}." for key, setting in settings.items()]


def target_lines(ladder: LadderState) -> list[str]:
    target = ladder.target
    facts = winner_facts(target.state, target.winner) if target and target.state and target.winner else []
    return [*target_settings(ladder), *facts]


def print_ladder(console: Console, ladder: LadderState) -> None:
    headings, rows = stages_table(ladder)
    console.print(f"{ladder.name} ({ladder.status}). A ladder; each row is a sweep of its own.", style="bold")
    console.print(make_table(headings, [list(map(Text, row)) for row in rows]), soft_wrap=False)
    console.print()
    console.print(ladder.verdict, style="bold")
    for line in target_lines(ladder):
        console.print(line)
    for warning in ladder.warnings:
        console.print(f"Warning: {warning}", style="yellow")


def ladder_as_data(ladder: LadderState) -> dict[str, Any]:
    """For `status --json`. As for a sweep, `best` is the result, and `trials` lists all."""
    steps = [_stage_as_data(step) for step in ladder.steps]
    target = _stage_as_data(ladder.target) if ladder.target else None
    largest_first = [*([target] if target else []), *reversed(steps)]
    trials = [{"sweep": each["sweep"], **trial} for each in largest_first for trial in each.pop("trials")]
    return {
        "name": ladder.name,
        "status": ladder.status,
        "metric": ladder.states[0].metric if ladder.states else None,
        "mode": ladder.states[0].sweep["mode"] if ladder.states else None,
        "verdict": ladder.verdict,
        "warnings": ladder.warnings,
        "size_unit": ladder.record.size_unit,
        "data_unit": ladder.record.data_unit,
        "steps": steps,
        "target": target,
        "best": largest_first[0]["best"],
        "trials": trials,
    }


def _stage_as_data(each: StageResult) -> dict[str, Any]:
    of_sweep = as_data(each.state, each.selection) if each.state and each.selection else {}
    return {
        **asdict(each.stage),
        "status": each.status,
        "best_value": each.best_value,
        "worker_seconds": each.worker_seconds,
        "best": of_sweep.get("best"),
        "model": of_sweep.get("model"),
        "trials": of_sweep.get("trials", []),
    }
