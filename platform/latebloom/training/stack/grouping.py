"""Which members can share a stack."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from latebloom.config.values import identity
from latebloom.training.stack.fingerprint import take_fingerprint
from latebloom.training.stack.member import Member
from latebloom.training.stack.obstacles import obstacle
from latebloom.training.stack.optimizers import optimizer_shape, update_counts
from latebloom.training.stack.varying import Path, describe_path, value_at


def prepare(member: Member) -> bool:
    """Look at it as it is now. False if it must first take a step alone.

    One such step shows which weights get a gradient, and a second whether a step changes anything but tensors.
    """
    is_settled = member.is_checked and not member.trainer.callback_list.may_change_model and not member.own_state()
    if member.obstacle or (is_settled and not member.train_step.averaging.started):
        return True
    member.enter()
    member.obstacle = obstacle(member)
    if member.obstacle:
        return True
    layout = [[(id(weight), weight.requires_grad) for weight in group["params"]] for group in member.groups]
    if layout != member.layout:
        member.layout = layout
        member.trained = []
        member.fingerprint = None
        return False
    fingerprint = take_fingerprint(member.model, member.learner.task, member.learner.hp, member.own_state())
    before = member.tensors
    member.tensors = dict(member.model.named_parameters()) | dict(member.model.named_buffers())
    if member.fingerprint is None:
        member.fingerprint = fingerprint
        return False
    replaced = (f"model.{name}" for name, tensor in member.tensors.items() if before.get(name) is not tensor)
    if not member.trained and (changed := [*fingerprint.differences(member.fingerprint), *replaced]):
        member.obstacle = f"a step sets {changed[0]}, which a stack would do for one member only"
        return True
    if fingerprint != member.fingerprint or not member.trained:
        member.is_checked = member.are_scores_checked = False
    member.fingerprint = fingerprint
    if not member.trained:
        groups = member.train_step.optimization.groups_in_effect()
        member.trained = [
            own for group in groups if (own := [each for each in group["params"] if each.grad is not None])
        ]
    counts = update_counts(member)  # A callback may reset them at any time.
    if not member.trained:
        member.obstacle = "none of its weights has a gradient"
    elif len(counts) > 1:
        member.obstacle = "its weights have had different numbers of updates"
    elif counts == {0}:
        return False
    member.kind = fingerprint.digest, optimizer_shape(member)
    return True


class Grouping:
    """Members go together if they are of one kind, and share the values that a stack has failed to let differ."""

    def __init__(self) -> None:
        self._pinned: dict[Hashable, list[Path]] = defaultdict(list)  # by kind

    def pin(self, kind: Hashable, paths: Iterable[Path]) -> bool:
        """Returns whether any is new."""
        new = [path for path in paths if path not in self._pinned[kind]]
        self._pinned[kind] += new
        return bool(new)

    def groups(self, members: Sequence[Member]) -> list[list[Member]]:
        by_key: dict[Hashable, list[Member]] = {}
        for member in members:
            values = (_shown(member, path) for path in self._pinned[member.kind])
            by_key.setdefault((member.kind, *values), []).append(member)
        return list(by_key.values())

    def why_apart(self, member: Member, others: Sequence[Member]) -> str:
        """From the one that is most like it. A clause that follows "trains alone, because"."""
        what = min((self._differences(member, other) for other in others), key=len)[0]
        return (
            f"the trials differ in {what}, which a stack's members must share. A choice of few values would group them"
        )

    def _differences(self, member: Member, other: Member) -> list[str]:
        assert member.fingerprint is not None and other.fingerprint is not None
        paths = self._pinned[member.kind]
        pinned = [describe_path(path) for path in paths if _shown(member, path) != _shown(other, path)]
        return [*member.fingerprint.differences(other.fingerprint), *pinned] or ["the optimizer's groups"]


def _shown(member: Member, path: Path) -> str | None:
    try:
        return identity(value_at(member, path))
    except (AttributeError, KeyError):  # Its `when` does not hold.
        return None
