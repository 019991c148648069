"""The commands that steer a running sweep from another process: add and stop."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latebloom.cli.options import Dir, Name, Verbose, find_ladder, find_state
from latebloom.errors import InputError, SearchError

if TYPE_CHECKING:
    from latebloom.storage.state import SweepState


def add(
    name: Name,
    values: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="Such as lr=0.003.")],
    dir: Dir = "runs",
    verbose: Verbose = False,
) -> None:
    """Add a trial to a running sweep. A key that you leave out has the best trial's value."""
    from latebloom.config.added_point import as_words, completed, read_values
    from latebloom.config.space_changes import space_of
    from latebloom.results.ranking import ranked
    from latebloom.search.steering import trial_at
    from latebloom.storage.lease import holder
    from latebloom.storage.requests import Request, send, wait_for_answer

    state = find_state(name, dir)
    space = space_of(state.sweep)
    given = read_values(space, values)
    leader = next((trial for trial in ranked(state) if trial.usable), None)
    point = completed(space, given, leader.point if leader else {})
    run = holder(state.folder)
    if run is None:
        raise InputError(f"{name} is not running ({state.status}). {_how_to_try_later(state, point)}")
    answer = wait_for_answer(state.folder, run, send(state.folder, run, Request("add", values=as_words(point))))
    if answer is None:
        trial = trial_at(find_state(name, dir), point)
        if trial is None:
            raise SearchError(f"{name} ended before it took the trial. {_how_to_try_later(state, point)}")
        print(f"{trial.name} is in the record, but {name} is no longer running. Its next run goes on with it.")
    elif answer.is_refusal:
        raise InputError(f"{answer.text} {_how_to_try_later(state, point)}")
    else:
        print(answer.text)
    middles = {dimension.key: dimension.distribution.at(0.5) for dimension in space.dimensions}
    for key, word in zip(point, as_words(point), strict=True):
        if key in given:
            source = ""
        elif leader and key in leader.point and leader.point[key] == point[key]:
            source = f" (from {leader.name}, the best so far)"
        elif point[key] == middles[key]:
            source = " (the middle of its range)"
        else:
            source = " (which a given key needs)"
        print(f"  {word.removeprefix('params.')}{source}")


def stop(
    name: Name,
    trial: Annotated[str | None, typer.Argument(help="End only this trial, for good.")] = None,
    dir: Dir = "runs",
    verbose: Verbose = False,
) -> None:
    """Have a running sweep save and end, as Ctrl-C does, or end one of its trials."""
    from latebloom.search.steering import how_it_ended, stoppable_trial
    from latebloom.storage.lease import holder
    from latebloom.storage.requests import Request, look_seconds, send, wait_for_answer

    if trial is None and (ladder := find_ladder(name, dir)):
        from latebloom.cli.ladders import stop_ladder

        stop_ladder(ladder)
        return
    state = find_state(name, dir)
    folder = state.folder
    run = holder(folder)
    if run is None:
        raise InputError(f"{name} is not running ({state.status}), so there is nothing to stop.")
    answer = wait_for_answer(folder, run, send(folder, run, Request("stop", trial)))
    if answer and answer.is_refusal:
        raise InputError(answer.text)
    if trial is None:
        if answer:
            print(f"{name} is saving.", flush=True)
        while holder(folder) == run:
            time.sleep(look_seconds(folder))
        status = find_state(name, dir).status
        print(f"{name} has finished." if status == "finished" else f"{name} has stopped. The same run resumes it.")
    elif answer:
        print(answer.text)
    else:
        state = find_state(name, dir)
        chosen = stoppable_trial(state, trial)
        if not chosen.status.is_finished:
            raise SearchError(f"{name} ended before it had stopped {trial}. Ask again once it runs.")
        print(how_it_ended(state, chosen))


def _how_to_try_later(state: "SweepState", point: dict[str, Any]) -> str:
    from latebloom.config.overrides import as_yaml
    from latebloom.results.widening import how_to_resume

    search = state.sweep["search"]
    overrides = [f"search.first={as_yaml([*search['first'], point])}"]
    has_budget = any(search["budget"].values())
    counted = sum(trial.origin != "added" and not trial.is_skipped for trial in state.searched_trials)
    is_used_up = counted >= search["trials"] if search["trials"] else state.status != "interrupted" and not has_budget
    if is_used_up:
        overrides.append(f"search.trials={counted + 1}")
    budget = " (with a larger search.budget, if that is spent)" if has_budget else ""
    return how_to_resume(state, overrides, f"To try these values{budget}")
