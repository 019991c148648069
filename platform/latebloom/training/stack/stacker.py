"""Answers the members' requests in stacks, and falls back or shrinks where a stack does not work."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from latebloom.training.data.indexed import IndexedSource
from latebloom.training.requests import ScoresWanted, StepsWanted
from latebloom.training.stack.checking import Mismatch, check_step
from latebloom.training.stack.grouping import Grouping, prepare
from latebloom.training.stack.member import Member
from latebloom.training.stack.memory import free_bytes, is_out_of_memory
from latebloom.training.stack.model import StackedModel
from latebloom.training.stack.pace import Pace
from latebloom.training.stack.scores import pass_name, score_together
from latebloom.training.stack.steps import Stack
from latebloom.training.stack.tensors import keeping_changes, stack_by_name, trained_weights
from latebloom.training.stack.varying import Differs, Varying
from latebloom.training.task import overrides

_ROUND_SECONDS = 1.0  # Then each member can look at its clock, its losses and its orders.
_FEWEST_TIMED_STEPS = 8  # A shorter stretch, as to catch up, shows mostly the cost of copying.
_MOST_FAILURES = 3  # in a row, before a kind is given up
_NEIGHBOURS = 8  # groups to each side that are compared, to say why a trial is in none of them
_SCORING_BYTES = 2**23  # of activations in one call; more than a cache holds is no faster
_COPIES_OF_ACTIVATIONS = 3  # with their gradients and temporaries
_COPIES_OF_WEIGHTS = 8
_SHARE_OF_MEMORY = 0.25  # of what is free


@dataclass
class _Kind:
    """What is known of the members that have one fingerprint."""

    pace: Pace = field(default_factory=Pace)
    obstacle: str | None = None
    most: int = 2**31  # members in one stack
    failures: int = 0
    activation_bytes: int | None = None  # of one member's step
    scores_in_bulk: bool = True
    scores_alone: bool = False


class Stacker:
    """`warn` takes a topic and a sentence. `is_wanted_elsewhere` is asked after each step."""

    def __init__(self, warn: Callable[[str, str], None], is_wanted_elsewhere: Callable[[], bool]) -> None:
        self.member_steps = 0  # taken in stacks
        self.stack_steps = 0
        self.lone: dict[int, str] = {}  # why members, by number, have trained alone since a stack last ran
        self._warn = warn
        self._is_wanted_elsewhere = is_wanted_elsewhere
        self._kinds: dict[Hashable, _Kind] = defaultdict(_Kind)
        self._grouping = Grouping()
        self._varying: Varying | None = None  # of the stack at hand

    def take_steps(self, wanted: Mapping[Member, StepsWanted]) -> list[Member]:
        """Returns the members whose requests are answered. The others wait, for those behind to catch up."""
        unprepared = [member for member in wanted if not prepare(member)]
        if unprepared:
            for member in unprepared:
                wanted[member].alone = 1
            return unprepared
        answered = []
        able = []
        for member in wanted:
            if why := member.obstacle or self._kinds[member.kind].obstacle:
                answered += self._leave_alone([member], wanted, why, is_lasting=True)
            else:
                able.append(member)
        groups = self._grouping.groups(able)
        for place, group in enumerate(groups):
            kind = self._kinds[group[0].kind]
            if len(group) == 1:
                others = [
                    each[0] for each in groups[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS] if each is not group
                ]
                why = self._grouping.why_apart(group[0], others) if others else None
                answered += self._leave_alone(group, wanted, why)
            elif not kind.pace.is_worthwhile(min(len(group), kind.most)):
                answered += self._leave_alone(group, wanted, f"a stack of {len(group)} is no faster than one by one")
            else:
                answered += self._advance(group, kind, wanted)
        return answered

    def _leave_alone(
        self, members: list[Member], wanted: Mapping[Member, StepsWanted], why: str | None, is_lasting: bool = False
    ) -> list[Member]:
        for member in members:
            state = member.trainer.state
            wanted[member].alone = max(int(_ROUND_SECONDS * state.step / max(state.seconds, 1e-9)), 1)
            if why:
                self.lone[member.number] = why
            if why and is_lasting:
                self._warn(f"stack/{why}", f"Trials such as {member.name} train alone, because {why}.")
        return members

    def _advance(self, group: list[Member], kind: _Kind, wanted: Mapping[Member, StepsWanted]) -> list[Member]:
        """Those with the most steps left go first, so that all come to end their epochs together."""
        most, *fewer = sorted({wanted[member].most for member in group}, reverse=True)
        steps = most - fewer[0] if fewer else most
        behind = [member for member in group if wanted[member].most == most]
        if len(behind) == 1 or not kind.pace.is_worthwhile(min(len(behind), kind.most)):
            for member in behind:
                wanted[member].alone = steps
            return behind
        behind.sort(key=lambda member: not member.is_checked)  # Newcomers are checked against the others' code.
        members = behind[: kind.most if kind.activation_bytes else 2]  # Two show how much memory more would take.
        try:
            with self._quietly():
                if newcomers := [member for member in members if not member.is_checked]:
                    self._check(members[0], newcomers, kind, wanted)
                    is_resized = len(members) < min(len(behind), kind.most) or len(members) > kind.most
                    if is_resized or any(member.obstacle for member in newcomers):
                        return []
                self._train(members, steps, kind, wanted)
        except Differs as differs:
            if not self._grouping.pin(members[0].kind, [differs.path]):
                kind.obstacle = "it reads a part of hp that cannot be compared between trials"
        except Exception as error:
            self._fall_back(members, kind, wanted, error)
        return [member for member in members if wanted[member].is_answered]

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        self._varying = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # The pace shows whether it matters.
            yield

    def _note_stack(self, stack: Stack) -> None:
        self._varying = stack.model.varying

    def _check(
        self, template: Member, newcomers: list[Member], kind: _Kind, wanted: Mapping[Member, StepsWanted]
    ) -> None:
        begun = time.perf_counter()
        for member, step in zip(newcomers, check_step(template, newcomers, self._note_stack), strict=True):
            wanted[member].seconds += (time.perf_counter() - begun) / len(newcomers)
            member.is_checked = True
            member.obstacle = step.obstacle
            kind.pace.note_alone(step.seconds)
            if kind.activation_bytes is None:
                kind.activation_bytes = max(step.activation_bytes, 1)
                self._fit_into_memory(member, kind)

    def _fit_into_memory(self, member: Member, kind: _Kind) -> None:
        weights = sum(weight.nbytes for weight in trained_weights(member))
        each = _COPIES_OF_ACTIVATIONS * (kind.activation_bytes or 0) + _COPIES_OF_WEIGHTS * weights
        each += sum(tensor.nbytes for tensor in member.tensors.values())
        kind.most = min(kind.most, max(int(_SHARE_OF_MEMORY * free_bytes(member.learner.context.device) / each), 2))

    def _train(self, members: list[Member], steps: int, kind: _Kind, wanted: Mapping[Member, StepsWanted]) -> None:
        begun = time.perf_counter()
        stack = Stack(members[0], members)
        self._note_stack(stack)
        try:
            stack.train(steps, lambda: self._is_wanted_elsewhere() or time.perf_counter() - begun > _ROUND_SECONDS)
        finally:
            seconds = time.perf_counter() - begun
            self.member_steps += stack.steps * len(members)
            self.stack_steps += stack.steps
            for member in members if stack.steps else ():
                wanted[member].taken = stack.steps
                wanted[member].seconds += seconds / len(members)
                wanted[member].error = stack.errors.get(member)
        is_whole_epoch = stack.steps == members[0].trainer.state.epoch_steps == wanted[members[0]].most
        kind.failures = 0
        self.lone.clear()
        if is_whole_epoch or stack.steps >= _FEWEST_TIMED_STEPS or seconds > _ROUND_SECONDS:
            kind.pace.note_stacked(len(members), seconds / stack.steps)

    def _fall_back(
        self, members: list[Member], kind: _Kind, wanted: Mapping[Member, StepsWanted], error: Exception
    ) -> None:
        if is_out_of_memory(error) and len(members) > 2:
            kind.most = max(len(members) // 2, 2)
            self._warn("stack/memory", f"A stack of {len(members)} ran out of memory, so stacks are made smaller.")
        elif isinstance(error, Mismatch) and kind.failures + 1 < _MOST_FAILURES:
            kind.failures += 1  # Once in thousands of steps, a ReLU's input is rounded to the other side of 0.
            for member in members:
                wanted[member].alone = 1
        elif self._varying and self._grouping.pin(members[0].kind, self._varying.used):
            kind.failures = 0  # Perhaps a tensor could not stand for those numbers.
        elif isinstance(error, Mismatch):
            kind.obstacle = str(error)
        else:  # One member may be to blame, and will then fail by itself.
            kind.failures += 1
            if kind.failures >= _MOST_FAILURES:
                kind.obstacle = "two of them do not fit in memory" if is_out_of_memory(error) else _vmap_failure(error)
            self._leave_alone([member for member in members if not wanted[member].is_answered], wanted, None)

    def score(self, wanted: Mapping[Member, ScoresWanted]) -> None:
        """Answers every request, if only by leaving it to the member."""
        able = [member for member in wanted if member.is_checked and _can_be_scored(member, wanted[member].splits)]
        for group in self._grouping.groups(able):
            kind = self._kinds[group[0].kind]
            if kind.obstacle or not kind.pace.is_worthwhile(min(len(group), kind.most)):
                continue
            alike: dict[Hashable, list[Member]] = {}
            for member in group:
                splits = wanted[member].splits
                alike.setdefault((*splits, *(pass_name(member, split) for split in splits)), []).append(member)
            for members in alike.values():
                for first in range(0, len(members), kind.most):
                    self._score(members[first : first + kind.most], kind, wanted)

    def _score(self, members: Sequence[Member], kind: _Kind, wanted: Mapping[Member, ScoresWanted]) -> None:
        if kind.scores_alone or (len(members) == 1 and not kind.scores_in_bulk):
            return
        begun = time.perf_counter()
        learner = members[0].learner
        growth = max((learner.settings.eval_batch_size or 1) / learner.required_loader("train").batch_size, 1)
        at_once = int(_SCORING_BYTES / (len(members) * (kind.activation_bytes or 1) * growth))
        try:
            with self._quietly():
                tensors = stack_by_name(members, list(members[0].tensors))
                model = StackedModel(members[0], members, tensors)
                self._varying = model.varying
                for split in wanted[members[0]].splits:
                    with keeping_changes(members, tensors):
                        scores = score_together(model, members, split, max(at_once, 1) if kind.scores_in_bulk else 1)
                    for member, scored in zip(members, scores, strict=True):
                        wanted[member].scored[split] = scored
        except Differs:
            kind.scores_alone = True  # That is no reason to train them apart.
        except Exception:
            kind.scores_alone = not kind.scores_in_bulk
            kind.scores_in_bulk = False
        for member in members:
            wanted[member].seconds = (time.perf_counter() - begun) / len(members)


def _can_be_scored(member: Member, splits: list[str]) -> bool:
    callbacks = member.trainer.callback_list
    if member.obstacle or overrides(member.learner.task, "evaluate") or member.train_step.averaging.started:
        return False
    if callbacks.may_change_model_in("on_train_end", "on_eval_start", "on_eval_end"):
        return False
    loaders = map(member.learner.required_loader, splits)
    return all(isinstance(loader, IndexedSource) and not loader.ordered for loader in loaders)


def _vmap_failure(error: Exception) -> str:
    said = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
    return f"its step does not run under torch.func.vmap ({type(error).__name__}: {said:.200})"
