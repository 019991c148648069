"""Compares a stack's step with the one that each member would take alone, and leaves the members as they were."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from latebloom.training import rng
from latebloom.training.data.indexed import IndexedSource
from latebloom.training.evaluation import evaluating
from latebloom.training.means import Sums
from latebloom.training.stack.member import Member
from latebloom.training.stack.obstacles import bias_of_noise
from latebloom.training.stack.optimizers import keeping_other_states
from latebloom.training.stack.steps import Stack
from latebloom.training.stack.tensors import keeping_buffers, trained_weights

TOLERANCE = {"fp32": 1e-3, "bf16": 0.1}  # relative to a norm. A ReLU on its edge may round either way.
_UPDATE_TOLERANCE = 1e-3


class Mismatch(Exception):
    def __init__(self, why: str, has_draws: bool = False) -> None:
        """`why` is a clause that follows "trains alone, because"."""
        super().__init__(why)
        self.has_draws = has_draws


@dataclass(frozen=True)
class LoneStep:
    losses: dict[str, float]
    gradients: list[Tensor]
    weights: list[Tensor]  # after the update
    tensors: dict[str, Tensor]  # all its parameters and buffers
    has_draws: bool
    seconds: float
    activation_bytes: int
    obstacle: str | None  # why later steps would differ all the same


def check_step(template: Member, members: Sequence[Member], on_stack: Callable[[Stack], None]) -> list[LoneStep]:
    """Raises `Mismatch`, or what the stack does. Draws are compared from one seed, and else with dropout off."""
    try:
        return _compare(template, members, on_stack, _without_dropout_layers)
    except Mismatch as mismatch:
        if not mismatch.has_draws:
            raise
        return _compare(template, members, on_stack, _in_eval_mode)


def _without_dropout_layers(module: nn.Module) -> bool:
    return module.training and type(module) is not nn.Dropout


def _in_eval_mode(module: nn.Module) -> bool:
    return False


@contextmanager
def _modes(model: nn.Module, is_training: Callable[[nn.Module], bool]) -> Iterator[None]:
    changed = [module for module in model.modules() if module.training and not is_training(module)]
    for module in changed:
        module.training = False
    try:
        yield
    finally:
        for module in changed:
            module.training = True


def _compare(
    template: Member,
    members: Sequence[Member],
    on_stack: Callable[[Stack], None],
    is_training: Callable[[nn.Module], bool],
) -> list[LoneStep]:
    stack = Stack(template, members)
    on_stack(stack)
    device = template.learner.context.device
    start = stack.weights.rows.flat.clone()
    with rng.fork(0, device):
        seeded = rng.Snapshot.take(device)
        try:
            alone = [_lone_step(member, seeded, is_training) for member in members]
        finally:
            stack.weights.write()
            stack.optimizer.write()
            stack.data.rewind()
        try:
            seeded.restore(device)
            with _modes(template.model, is_training):
                losses = stack.compute_gradients(randomness="same")
        finally:
            stack.data.rewind()
    tolerance = TOLERANCE[template.learner.settings.precision]
    gradients = stack.weights.rows.holding([step.gradients for step in alone]).flat
    found = {"gradient": _are_near(stack.weights.gradients.flat, gradients, tolerance)}
    for rows, means in losses:
        for name, mean in means.items():
            places = range(len(members)) if rows is None else rows.tolist()
            wanted = torch.tensor([alone[place].losses.get(name, np.nan) for place in places])
            found[f'loss "{name}"'] = _are_near((mean.total / mean.weight).cpu(), wanted, tolerance)
    for name, tensor in stack.weights.others.items():
        found[f"tensor {name}"] = _are_near(tensor, torch.stack([step.tensors[name] for step in alone]), tolerance)
    # From the same gradient, as Adam makes a whole step of one that is only rounding error.
    stack.weights.gradients.flat.copy_(gradients)
    stack.optimizer.step(np.ones(len(members)))
    updates = stack.weights.rows.holding([step.weights for step in alone]).flat - start
    rounding = 4 * torch.finfo(start.dtype).eps * torch.linalg.vector_norm(start, dim=1)
    found["update"] = _are_near(stack.weights.rows.flat - start, updates, _UPDATE_TOLERANCE, rounding)
    if unlike := next((name for name, is_near in found.items() if not is_near), None):
        clause = f"its {unlike} in a stack differs from that of a step taken alone"
        raise Mismatch(clause, any(step.has_draws for step in alone))
    return alone


def _are_near(found: Tensor, wanted: Tensor, tolerance: float, slack: Tensor | float = 1e-7) -> bool:
    """Member by member. One that is diverging proves nothing."""
    if torch.equal(found, wanted):
        return True
    found, wanted = (each.reshape(len(each), -1).double() for each in (found, wanted))
    size = torch.linalg.vector_norm(wanted, dim=1)
    is_near = torch.linalg.vector_norm(found - wanted, dim=1) <= tolerance * size + slack
    return bool((is_near | ~(size < 1e12)).all())


def _lone_step(member: Member, seeded: rng.Snapshot, is_training: Callable[[nn.Module], bool]) -> LoneStep:
    member.enter()
    device = member.learner.context.device
    weights = trained_weights(member)
    state = member.trainer.state
    local_batch = next(member.learner.required_loader("train").batches(state.data_pass, state.data_offset, True))
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    seeded.restore(device)
    with _modes(member.model, is_training), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        begun = time.perf_counter()
        with keeping_other_states(member):
            losses = member.train_step.step_unrecorded(local_batch)
        sums = Sums()
        sums.add(losses)
        values = sums.values()  # This waits for a GPU.
        seconds = time.perf_counter() - begun
    after = rng.Snapshot.take(device)
    if random.getstate() != seeded.python or not _are_equal(after.numpy, seeded.numpy):
        raise Mismatch("it draws from NumPy or `random` in a step, and a stack would give all members the same draws")
    with_gradient = [weight for weight in member.train_step.optimization.parameters() if weight.grad is not None]
    if set(map(id, with_gradient)) != set(map(id, weights)):
        raise Mismatch("which of its weights get a gradient changes from step to step")
    cuda_draws = after.cuda is not None and seeded.cuda is not None and not torch.equal(after.cuda, seeded.cuda)
    has_draws = cuda_draws or not torch.equal(after.cpu, seeded.cpu)
    has_dropout = member.fingerprint is not None and any(member.fingerprint.dropouts.values())
    return LoneStep(
        losses=values,
        gradients=[weight.grad for weight in weights if weight.grad is not None],
        weights=[weight.detach().clone() for weight in weights],
        tensors={name: tensor.detach().clone() for name, tensor in member.tensors.items()},
        has_draws=has_draws,
        seconds=seconds,
        activation_bytes=sum(saved.values()),
        obstacle=None if has_draws or has_dropout else bias_of_noise(member),  # With draws, results differ anyway.
    )


def _are_equal(first: tuple[object, ...], second: tuple[object, ...]) -> bool:
    return all(np.array_equal(one, other) for one, other in zip(first, second, strict=True))  # type: ignore[arg-type]


def first_losses(member: Member) -> list[float] | None:
    """What its code makes of its next batch, to see whether anything else changes that. None if it cannot tell."""
    learner = member.learner
    loader = learner.required_loader("train")
    if not isinstance(loader, IndexedSource) or loader.ordered or loader.workers:
        return None
    if any(map(is_lazy, member.model.parameters())):
        return None
    member.enter()
    try:
        with keeping_buffers(member.model), evaluating(learner), learner.autocast():
            rng.seed(0, learner.context.device)
            batch = next(loader.batches(member.trainer.state.data_pass, limit=1)).parts[0][1]
            losses = learner.task.losses(learner.task.forward(learner.model, batch), batch)
            totals = [float(mean.total) for mean in losses.values()]
    except Exception:  # Its own first step will report that.
        return None
    return totals if all(map(math.isfinite, totals)) else None
