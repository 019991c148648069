"""Lets MLflow follow the sweeps of a results folder that were renamed or deleted."""

import logging
from typing import Any

from latebloom.errors import InputError
from latebloom.storage.state import SweepState, read_state, sweep_names
from latebloom.storage.store import Store
from latebloom.tracking.location import Tracker
from latebloom.tracking.names import SOURCE, storable
from latebloom.tracking.parents import Parent, free
from latebloom.tracking.sources import Source, holds, is_same, record_files, root_of

logger = logging.getLogger(__name__)

_EARLY_FILES = 50  # A sweep gets its id before its first result.


def is_orphan(parent: Parent, root: Store) -> bool:
    """Only a folder of this results folder counts as gone: any other may be on a disk that is out of sight."""
    in_sight = parent.source.is_on_this_host and is_same(root_of(parent.folder), root)
    return in_sight and not holds(parent.folder, parent.source.sweep_id)


def tidy(client: Any, tracker: Tracker, root: Store, parents: list[Parent]) -> list[str]:
    """Returns warnings."""
    warnings = []
    for parent in parents:
        mark = parent.freed_mark
        try:
            if (mark and mark.exists()) or not is_orphan(parent, root):
                continue
            if not parent.run.deleted and (state := _renamed(parent, root, parents)):
                hand_over(client, tracker, parent, state, parents)
            else:
                logger.info("%s is gone, so its files in MLflow go too.", parent.folder)
                free(client, parent)
        except Exception as error:  # That is another sweep's trouble.
            warnings.append(f"MLflow could not let go of {parent.folder}, which is gone: {tracker.explain(error)}.")
    return warnings


def _renamed(parent: Parent, root: Store, parents: list[Parent]) -> SweepState | None:
    """The sweep under its new name. Of several copies, the one that has come furthest."""
    sweep_id = parent.source.sweep_id
    taken = [other.folder for other in parents if other.source.sweep_id == sweep_id and not other.run.deleted]
    names = [name for name in sweep_names(root) if not any(is_same(root / name, folder) for folder in taken)]
    holders = [name for name in names if holds(root / name, sweep_id, _EARLY_FILES)]
    for name in sorted(holders, key=lambda name: -len(record_files(root / name))):
        try:
            state = read_state(root, name)
        except InputError:
            continue
        if state.id == sweep_id and parent.source.leads_to(state):
            return state
    return None


def hand_over(client: Any, tracker: Tracker, parent: Parent, state: SweepState, parents: list[Parent]) -> None:
    """The runs are now that folder's. An experiment that was named for the old folder alone takes the new name."""
    name = storable(state.folder.name)
    others = [each for each in parents if each is not parent and each.experiment_id == parent.experiment_id]
    is_its_own = parent.experiment_name == parent.folder.name and all(each.run.deleted for each in others)
    if is_its_own and not state.sweep["tracking"].get("experiment") and not client.get_experiment_by_name(name):
        client.rename_experiment(parent.experiment_id, name)
        for each in (parent, *others):
            each.experiment_name = name
    parent.source = Source.of(state, tracker)
    parent.folder = state.folder
    client.set_tag(parent.run.id, SOURCE, parent.source.text)
