"""A Trainer's state after an evaluation: its own checkpoint folder, and what that leaves out."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers.trainer_callback import ExportableState

from latebloom.integrations.framework_trial import STATE, FrameworkTrial
from latebloom.training.checkpoint_writer import serialize
from latebloom.worker.own_code.link import Files
from latebloom.worker.own_code.loop_state import set_switches, switches_of


def save(trainer: Any, trial: FrameworkTrial, fetches: dict[str, Any]) -> Files:
    """Call it on every rank. The folder that these files make is one for `from_pretrained`."""
    state = trial.state_dict(trainer.args.device) | {
        "fetches": fetches,
        "switches": switches_of(trainer.model),
        "best_checkpoint": trainer.state.best_model_checkpoint,
        "unlogged_loss": trainer._tr_loss,
        "last_logged_step": trainer._globalstep_last_logged,
    }
    files = {STATE: bytes(serialize(state))}
    # The public way, `control.should_save`, is subject to the user's settings, and comes before the search's answer.
    with tempfile.TemporaryDirectory(prefix="latebloom-save-") as folder:
        settings = {"output_dir": folder, "save_only_model": False, "save_total_limit": None, "push_to_hub": False}
        with _replaced(trainer.args, **settings):
            trainer._save_checkpoint(trainer.model_wrapped, trial=None)
        trainer.state.best_model_checkpoint = state["best_checkpoint"]
        for checkpoint in Path(folder).glob("checkpoint-*"):
            if trainer.args.should_save:
                trainer.state.save_to_json(str(checkpoint / "trainer_state.json"))
            for path in checkpoint.rglob("*"):
                # The Trainer would restore the random streams at other moments than they were saved at.
                if path.is_file() and not path.name.startswith("rng_state"):
                    files[path.relative_to(checkpoint).as_posix()] = path.read_bytes()
    return files


def restore(trainer: Any, trial: FrameworkTrial) -> None:
    """Call it once the Trainer has loaded its own files."""
    state = trial.state
    set_switches(trainer.model, state["switches"])
    best = trial.moved(state["best_checkpoint"])
    trainer.state.best_model_checkpoint = best if best and os.path.isdir(best) else None
    trainer._tr_loss += state["unlogged_loss"].to(trainer._tr_loss.device)
    trainer._globalstep_last_logged = state["last_logged_step"]
    _restore_callbacks(trainer)
    if trial.has_new_horizon and isinstance(trainer.lr_scheduler, LambdaLR):
        _apply_schedule(trainer.lr_scheduler)


def obstacle_to_saving(trainer: Any) -> str | None:
    is_sharded = (
        trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.is_distributed_loading_by_transformers
    )
    return "a sharded model" if is_sharded else None


def _restore_callbacks(trainer: Any) -> None:
    """Such as the patience of early stopping, which the Trainer by default starts again."""
    callbacks = [each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
    for name, saved in trainer.state.stateful_callbacks.items():
        alike = [each for each in callbacks if type(each).__name__ == name]
        states = saved if isinstance(saved, list) else [saved]  # A list grows with each checkpoint.
        for callback, state in zip(reversed(alike), reversed(states), strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def _apply_schedule(scheduler: LambdaLR) -> None:
    """Its functions are built for the new horizon, but the optimizer has loaded the last rate of the old one."""
    for group, base, factor in zip(
        scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True
    ):
        group["lr"] = base * factor(scheduler.last_epoch)


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
