"""The command that validates a sweep, and tries it briefly."""

from functools import partial
from typing import TYPE_CHECKING

from latebloom.cli.options import Dir, Overrides, SweepFile, Verbose
from latebloom.errors import InputError, SearchError, SettingError

if TYPE_CHECKING:
    from latebloom.config.space import Point
    from latebloom.config.sweep import Sweep
    from latebloom.worker.task_loading import TaskRef

_MOST_NAMES = 30


def check(sweep: SweepFile, overrides: Overrides = None, dir: Dir = "runs", verbose: Verbose = False) -> None:
    """Validate a sweep, try its first steps and estimate the cost. Keeps no results."""
    from latebloom.config.sweep_file import read_sweep

    read = read_sweep(sweep, overrides or ())
    from latebloom.search.advice import opening_notes
    from latebloom.search.devices import devices_for_check
    from latebloom.search.dry_run import validated
    from latebloom.search.learning import checked_learning
    from latebloom.search.trying import try_a_possible_point
    from latebloom.worker.mlflow_capture import capture_mlflow
    from latebloom.worker.task_loading import users_traceback

    for warning in read.warnings.values():  # now, as the task may well fail on such a value
        print(f"Warning: {warning}", flush=True)
    try:
        if read.ladder:
            from latebloom.cli.ladders import check_stages

            read, lines = check_stages(read, dir)
            print(*lines, sep="\n", flush=True)
        learnt = checked_learning(read, dir)
        with devices_for_check(read.resources) as of_devices, capture_mlflow():
            reference = validated(read)
            is_task = reference.command is None and isinstance(reference.code(), type)
            attempt = partial(_try_task if is_task else _try_own_code, read, reference)
            (facts, warnings), stand_in = try_a_possible_point(read, attempt)
    except SettingError as error:
        raise read.located(error) from None
    except (InputError, SearchError):
        raise
    except Exception as error:
        raise SearchError(f"the task failed on the middle configuration.\n{users_traceback(error)}") from None
    searched = ", ".join(dimension.key for dimension in read.space.dimensions) or "nothing"
    print(f"{read.name} is valid. It searches {searched}.")
    if stand_in:
        print(stand_in)
    facts += learnt
    for line in [*facts, *opening_notes(read), *(f"Warning: {warning}" for warning in [*warnings, *of_devices])]:
        print(line)
    for line in _on_resuming(read, dir):
        print(line)


def _on_resuming(sweep: "Sweep", dir: str) -> list[str]:
    """What `run` would say of the results that are there already."""
    from latebloom.search.resume import refuse_incomparable
    from latebloom.search.space_change import change_notes
    from latebloom.storage.record_files import RecordReader
    from latebloom.storage.state import fold
    from latebloom.storage.store import Store

    try:
        state = fold(RecordReader(Store(dir) / sweep.name))
        refuse_incomparable(state, sweep)
    except InputError as error:
        return [f"Warning: `latebloom run` would refuse it: {error}"]
    return change_notes(state, sweep)


def _try_task(sweep: "Sweep", reference: "TaskRef", point: "Point") -> tuple[list[str], list[str]]:
    from latebloom.results.formatting import format_duration
    from latebloom.search.dry_run import dry_run
    from latebloom.search.stack_dry_run import stack_advice

    tried = dry_run(sweep, reference, point)
    more = dict.fromkeys(tried.unfinished, "more than ")
    samples = ", ".join(f"{more.get(split, '')}{count:,} {split}" for split, count in tried.samples.items())
    reported = ", ".join(name for name in tried.metrics if name.startswith(("val/", "full_train/", "train/")))
    each = format_duration(tried.trial_seconds)
    cost = [
        f"A whole trial is {tried.steps:,} steps, about {each} on one {tried.device} worker here.",
        *_total_cost(sweep, tried.trial_seconds, can_prune=True),
    ]
    if tried.may_never_end:
        cost = ["A trial's cost is unknown, as nothing limits a pass over a stream that may be endless."]
    if sweep.resources.is_sharded:
        cost.append("The model was tried unsharded. What sharding refuses shows in a search's first trial.")
    elif sweep.resources.sharding != "none":
        cost.append("Nothing is sharded, as resources.workers is 1.")
    cost += stack_advice(sweep, reference, tried)
    facts = [
        f"The middle configuration has {tried.parameters:,} parameters. Samples: {samples}.",
        f"It reports {reported}." if reported else "Warning: it diverged within its first steps.",
        *cost,
    ]
    return facts, tried.warnings


def _try_own_code(sweep: "Sweep", reference: "TaskRef", point: "Point") -> tuple[list[str], list[str]]:
    from latebloom.results.formatting import format_duration
    from latebloom.search.advice import pausing_note
    from latebloom.search.own_dry_run import needs_ray_train, own_dry_run

    if needs_ray_train(sweep, reference.sources or {}):
        return ["It was not run, as ray.train works only on Ray. `latebloom train` runs one trial there."], []
    tried = own_dry_run(sweep, reference, point)
    first, last = tried.evaluations[0], tried.evaluations[-1]
    seconds = first.seconds + (sweep.epochs - first.epoch) * last.seconds / max(last.epoch - first.epoch, 1)
    facts = [
        f"It reports {', '.join(list(first.metrics)[:_MOST_NAMES])}. "
        f"The middle configuration has {sweep.metric} {first.metrics[sweep.metric]:.4g} at epoch {first.epoch}.",
        f"A whole trial takes about {format_duration(seconds)} on one worker here.",
        *_total_cost(sweep, seconds, can_prune=tried.pausing != "none"),
        pausing_note(sweep, tried.pausing),
    ]
    if tried.survives_a_pause:
        facts.append(f"A pause after epoch {first.epoch} left its next result the same to the last digit.")
    return facts, list(tried.warnings.values())


def _total_cost(sweep: "Sweep", trial_seconds: float, can_prune: bool) -> list[str]:
    from latebloom.config.averaging import describe_members
    from latebloom.results.formatting import format_duration
    from latebloom.search.points import trial_limit

    budget = sweep.search.budget
    if not sweep.search.trials and (budget.time or budget.worker_hours):
        return []
    count = trial_limit(sweep)
    pruned = ", and less with pruning" if can_prune and sweep.search.scheduler != "none" else ""
    trials = "1 whole trial comes" if count == 1 else f"{count:,} whole trials come"
    runs = max(len(sweep.members), 1)
    each = f"Each trial is the mean of {describe_members(sweep.search.average_over)}. " if sweep.members else ""
    lines = [f"{each}{trials} to about {format_duration(count * runs * trial_seconds)} of one worker{pruned}."]
    if confirm := sweep.search.confirm:
        reruns = min(confirm.top, count) * confirm.seeds * runs
        lines.append(f"The finalists' {reruns:,} reruns add about {format_duration(reruns * trial_seconds)}.")
    return lines
