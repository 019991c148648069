"""What the record says of the winner as Hugging Face's `save_pretrained` wrote it."""

import json

from latebloom.storage.events import ModelExported
from latebloom.storage.state import MODEL, SweepState
from latebloom.storage.trial_state import TrialState
from latebloom.worker.model_folder import PRETRAINED


def _export(state: SweepState, winner: TrialState | None) -> ModelExported | None:
    return state.last_export if winner and state.was_exported(winner) and state.sweep["tracking"]["model"] else None


def pretrained_path(state: SweepState, winner: TrialState | None) -> str | None:
    export = _export(state, winner)
    return f"{state.folder}/{MODEL}/{PRETRAINED}" if export and export.pretrained_call else None


def pretrained_warning(state: SweepState, winner: TrialState) -> str | None:
    export = _export(state, winner)
    return export.pretrained_warning if export else None


def pretrained_lines(state: SweepState, winner: TrialState) -> list[str]:
    export = _export(state, winner)
    if export is None or export.pretrained_call is None:
        return []
    path = pretrained_path(state, winner)
    if state.folder.path is None:
        return [f"Hugging Face: copy {path} to a FOLDER, then {export.pretrained_call}"]
    return [f"Hugging Face: {export.pretrained_call.replace('(FOLDER', '(' + json.dumps(path, ensure_ascii=False), 1)}"]
