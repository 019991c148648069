"""Where in MLflow a sweep's runs belong, given that its folder may be a copy, a backup, or under a used name."""

from dataclasses import dataclass, field
from typing import Any

from latebloom.errors import InputError
from latebloom.storage.state import SweepState
from latebloom.tracking.location import Tracker
from latebloom.tracking.names import storable
from latebloom.tracking.parents import Parent, find_parents, retire
from latebloom.tracking.runs import digest
from latebloom.tracking.sources import Source, holds, is_copy, is_same, present_name, root_of
from latebloom.tracking.tidying import hand_over, is_orphan, tidy


@dataclass
class Placement:
    experiment_id: str
    tracked_as: str  # the tag of its runs
    left_alone: str | None = None  # why these runs must not be written from this folder
    is_its_own: bool = True  # whether they were made from this folder
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def experiment_name(tracker: Tracker, state: SweepState, recorded: bool) -> str:
    name = state.sweep["tracking"].get("experiment") or (present_name(state) if recorded else state.name)
    if tracker.is_databricks and not name.startswith("/"):
        setting = "tracking.experiment" if recorded else "the callback's `experiment`"
        raise InputError(
            f'Databricks needs an experiment\'s path, which "{name}" is not. '
            f"Run it again with {setting} set to one, such as /Users/you@example.com/{name}."
        )
    return storable(name)


def open_experiment(client: Any, tracker: Tracker, name: str) -> str:
    location = tracker.artifacts and f"{tracker.artifacts}/{digest(name)[:8]}"
    return _existing_experiment(client, name) or client.create_experiment(name, location)


def _existing_experiment(client: Any, name: str) -> str | None:
    experiment = client.get_experiment_by_name(name)
    if experiment and experiment.lifecycle_stage != "active":
        client.restore_experiment(experiment.experiment_id)
    return experiment.experiment_id if experiment else None


def place(client: Any, tracker: Tracker, state: SweepState, name: str) -> Placement:
    """For a sweep with a record, whose experiment is to be `name`."""
    root = root_of(state.folder)
    _existing_experiment(client, name)  # Restoring an experiment restores all its runs, so that comes first.
    parents = find_parents(client, tracker, root, [name] if tracker.is_databricks else [name, state.name])
    warnings = tidy(client, tracker, root, parents)
    kin = [parent for parent in parents if parent.source.sweep_id == state.id]
    kin.sort(key=lambda parent: parent.experiment_name != name)
    own = next((parent for parent in kin if _is_own(parent, state)), None)
    if own and own.source.is_newer_than(state):
        return Placement(own.experiment_id, own.tracked_as, _older(state), warnings=warnings)
    for parent in kin if own is None else ():
        if reason := _reason_to_leave(parent, state, name):
            return Placement(parent.experiment_id, parent.tracked_as, reason, is_its_own=False, warnings=warnings)
        if not holds(parent.folder, state.id) and parent.source.leads_to(state):  # It has moved here.
            own = parent
            if not parent.run.deleted:
                hand_over(client, tracker, parent, state, parents)
            break

    notes = []
    for parent in parents:
        if not parent.run.deleted and _is_replaced(parent, state, name):
            retire(client, parent)
            if parent.source.sweep_id not in state.retired:
                notes.append(
                    f'The earlier runs of {parent.folder} in MLflow\'s "{parent.experiment_name}" are deleted.'
                )
    experiment_id = open_experiment(client, tracker, name)
    if own and own.experiment_id == experiment_id:
        if own.run.deleted:
            client.restore_run(own.run.id)
        if own.freed_mark:
            own.freed_mark.unlink(missing_ok=True)
        return Placement(experiment_id, own.tracked_as, warnings=warnings, notes=notes)
    source = Source.of(state, tracker)
    tracked_as = digest([state.id, source.folder, source.host]) if kin else state.id
    return Placement(experiment_id, tracked_as, warnings=warnings, notes=notes)


def _is_own(parent: Parent, state: SweepState) -> bool:
    """The same path on another host is either the same shared folder, or a copy that may have gone its own way."""
    source = parent.source
    if not is_same(parent.folder, state.folder):
        return False
    return source.is_on_this_host or source.leads_to(state) or source.is_newer_than(state)


def _reason_to_leave(parent: Parent, state: SweepState, name: str) -> str | None:
    """A copy gets runs of its own only once it has been run itself."""
    if is_same(parent.folder, state.folder):
        return None
    if not holds(parent.folder, state.id):
        return _older(state) if parent.experiment_name == name and parent.source.is_newer_than(state) else None
    is_the_lesser = parent.experiment_name == name or present_name(state) != state.name
    if is_the_lesser and is_copy(state.folder, parent.folder):
        return f"{state.folder} is a copy of {parent.folder}, which MLflow goes on showing."
    return None


def _older(state: SweepState) -> str:
    return (
        f"{state.folder} is older than what MLflow holds of this sweep, so MLflow is left as it is. "
        "Run the sweep to go on from this copy, or give another --tracking-uri to look at it."
    )


def _is_replaced(parent: Parent, state: SweepState, name: str) -> bool:
    """By this sweep: one that had its folder before, or its own runs in an experiment that it has left."""
    if not is_same(parent.folder, state.folder):
        return False
    if parent.source.sweep_id == state.id:
        return _is_own(parent, state) and parent.experiment_name != name
    return parent.source.sweep_id in state.retired or is_orphan(parent, root_of(state.folder))
