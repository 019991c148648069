"""The members' training batches. Those that would read the same samples in the same order share one batch."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch

from latebloom.training import trees
from latebloom.training.data.indexed import IndexedSource
from latebloom.training.data.source import LocalBatch
from latebloom.training.stack.fingerprint import describe_array
from latebloom.training.stack.member import Member
from latebloom.training.stack.model import Batches, shape_of
from latebloom.training.state import TrainerState


def data_name(member: Member, split: str) -> Hashable:
    """Equal for members whose sources give the same batches for the same seed and position."""
    if split not in member.data_names:
        member.data_names[split] = _describe(member.learner.required_loader(split))
    return member.data_names[split]


def _describe(loader: object) -> Hashable:
    if not isinstance(loader, IndexedSource) or loader.ordered:
        return id(loader)
    arrays = [None if each is None else describe_array(each) for each in (loader.members, loader.cumulative_weights)]
    samples: Hashable = (id(loader.dataset), loader.seed)  # A sample may be drawn at random.
    if loader.tensors is not None:
        samples = tuple((each.data_ptr(), each.shape, each.stride(), each.dtype) for each in loader.tensors)
    return samples, *arrays, loader.batch_size, loader.drop_last


@dataclass
class _Reader:
    leader: Member  # whose cursor it moves
    position: TrainerState
    places: list[int] = field(default_factory=list)
    batch: LocalBatch | None = None
    samples: int = 0


class StackedData:
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        readers: dict[Hashable, _Reader] = {}
        for place, member in enumerate(members):
            state = member.trainer.state
            loader = member.learner.required_loader("train")
            assert isinstance(loader, IndexedSource)
            where = state.data_pass, state.data_offset, loader.seed, loader.held_order.data_pass
            key = data_name(member, "train"), where
            if key not in readers:
                readers[key] = _Reader(member, TrainerState(data_pass=state.data_pass, data_offset=state.data_offset))
            readers[key].places.append(place)
        self._readers = list(readers.values())

    def next(self) -> list[Batches]:
        """Usually one entry. There are more where the members' batches differ in shape."""
        by_shape: dict[Hashable, list[_Reader]] = {}
        for reader in self._readers:
            reader.batch = reader.leader.train_step.cursor.next(reader.position)
            by_shape.setdefault(len(self._readers) == 1 or shape_of(_content(reader)), []).append(reader)
        return [self._joined(readers, is_whole=len(by_shape) == 1) for readers in by_shape.values()]

    def _joined(self, readers: list[_Reader], is_whole: bool) -> Batches:
        by_place = {place: _content(reader) for reader in readers for place in reader.places}
        places = sorted(by_place)
        rows = None if is_whole else torch.tensor(places, device=self._members[0].learner.context.device)
        if len(readers) == 1:
            return Batches(rows, _content(readers[0]), is_shared=True)
        return Batches(rows, trees.each(lambda *parts: torch.stack(parts), *map(by_place.get, places)), is_shared=False)

    def advance(self) -> None:
        for reader in self._readers:
            assert reader.batch is not None
            reader.samples += reader.batch.size
            reader.leader.train_step.cursor.advance(reader.position, reader.batch.size)
            reader.batch = None

    def write(self) -> None:
        """Each member's cursor then stands where its steps have taken it."""
        for reader in self._readers:
            for member in map(self._members.__getitem__, reader.places):
                state = member.trainer.state
                state.data_pass = reader.position.data_pass
                state.data_offset = reader.position.data_offset
                state.samples += reader.samples
                if member is not reader.leader:
                    member.train_step.cursor.close()

    def rewind(self) -> None:
        """After a batch that was read, and not trained on."""
        for member in self._members:
            member.train_step.cursor.close()


def _content(reader: _Reader) -> object:
    assert reader.batch is not None
    return reader.batch.parts[0][1]
