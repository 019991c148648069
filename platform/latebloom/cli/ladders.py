"""What the commands print of a ladder, and how they stop one."""

import time

from latebloom.cli.options import command_for
from latebloom.config.ladder_sweeps import stage_sweep, step_changes
from latebloom.config.sweep import Sweep
from latebloom.errors import InputError
from latebloom.results.formatting import count_of, make_console
from latebloom.results.ladder import LadderState
from latebloom.results.ladder_summary import describe_values, print_ladder, scale_cells, scale_headings
from latebloom.results.report import FILE
from latebloom.storage.ladder import read_ladder
from latebloom.storage.lease import holder
from latebloom.storage.requests import Request, look_seconds, send, wait_for_answer
from latebloom.storage.store import Store


def print_outcome(ladder: LadderState, dir: str, tracking_uri: str | None) -> None:
    console = make_console()
    console.print()
    print_ladder(console, ladder)
    console.print(f"Report: {ladder.folder}/{FILE}")
    console.print(f"MLflow: {command_for('ui', ladder.name, dir, tracking_uri)}")


def stop_ladder(ladder: LadderState) -> None:
    """Only its sweeps take requests, so each that starts is asked, until one has stopped the ladder."""
    folder = ladder.folder
    run = holder(folder)
    if run is None:
        raise InputError(f"{ladder.name} is not running ({ladder.status}), so there is nothing to stop.")
    asked = set()
    while holder(folder) == run:
        record = read_ladder(folder)
        for stage in record.stages if record else ():
            own_folder = folder.parent / stage.sweep
            if (own_run := holder(own_folder)) and own_run not in asked:
                asked.add(own_run)
                if wait_for_answer(own_folder, own_run, send(own_folder, own_run, Request("stop"))):
                    print(f"{stage.sweep} is saving.", flush=True)
        time.sleep(look_seconds(folder))
    after = LadderState.read(folder)
    has_finished = after is not None and after.status == "finished"
    print(f"{ladder.name} has finished." if has_finished else f"{ladder.name} has stopped. The same run resumes it.")


def check_stages(base: Sweep, dir: str) -> tuple[Sweep, list[str]]:
    """Returns the smallest step's sweep, and the lines that describe the whole ladder."""
    from latebloom.ladder.plan import make_plan, survey
    from latebloom.ladder.run import budget_note
    from latebloom.search.points import trial_limit

    plan = make_plan(base, survey(base), Store(dir))
    record = plan.record
    sweeps = [
        stage_sweep(base, entry, stage.sweep, step_changes(base, entry, is_first=stage is record.steps[0]))
        for stage in record.steps
        if (entry := plan.entries[stage.sweep])
    ]
    counts = [trial_limit(sweep) for sweep in sweeps] + [1]
    is_open_ended = any(sweep.search.budget.model_dump(exclude_none=True) for sweep in sweeps)
    work = [(stage.size or 0) * (stage.data or 0) * count for stage, count in zip(record.stages, counts, strict=False)]
    lines = [f"{base.name} is a ladder. {budget_note(base)}".rstrip()]
    for stage, count, share in zip(record.stages, counts, work, strict=False):
        scale = zip(scale_cells(record, stage), scale_headings(record), strict=True)
        facts = [f"{heading} {cell}" for cell, heading in scale]
        if stage is record.target or not is_open_ended:
            facts.append(count_of(count, "trial"))
        if share and not is_open_ended:
            facts.append(f"{share / sum(work):.0%} of the compute")
        lines.append(f"  {stage.sweep}: {describe_values(stage)} ({'; '.join(facts)})")
    lines += [f"Warning: {warning}" for warning in record.warnings]
    return sweeps[0], [*lines, "Only the smallest step is tried, and what follows is about that one."]
