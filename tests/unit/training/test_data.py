"""Which samples reach which batch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import Subset, TensorDataset, random_split

import latebloom as lb
from latebloom.config.loop_settings import LoopSettings
from latebloom.config.params import Plain
from latebloom.training.batches import moved
from latebloom.training.data.loader import make_loader
from latebloom.training.parallel import DistributedContext
from support.loop_tasks import Augmented, Blobs, Noisy, drive, fit, same


def batches(dataset, batch_size, size=1, data_pass=0, start=0, **loop):
    """Each global batch's first column, put together from what every rank gets."""
    task, per_rank = Blobs(), []
    task.splits["train"], task.hp = dataset, Plain({"batch_size": batch_size})
    for rank in range(size):
        context = DistributedContext()
        context.rank, context.size = rank, size
        per_rank.append(
            make_loader(task, "train", LoopSettings(epochs=1, **loop), context).batches(data_pass, start, True)
        )
    found = []
    for batches in zip(*per_rank, strict=True):
        parts = [part for local_batch in batches for part in local_batch.parts]
        assert all(0 < rows == len(batch[0]) <= (loop.get("micro_batch_size") or rows) for rows, batch in parts)
        found.append(torch.cat([batch[0] for _, batch in parts]).tolist())
        assert {local_batch.size for local_batch in batches} == {len(found[-1])}
    return found


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 200), st.integers(1, 12), st.integers(1, 4), st.none() | st.integers(1, 5), st.data())
def test_every_sample_comes_once_and_a_batch_is_the_same_on_any_number_of_ranks(count, width, size, micro, data):
    numbers = TensorDataset(torch.arange(count))
    alone = batches(numbers, width)
    order = [sample for batch in alone for sample in batch]
    assert sorted(order) == list(range(count))
    assert batches(numbers, width, size, micro_batch_size=micro) == alone
    start = data.draw(st.integers(0, count - 1))
    rest = [order[begin : begin + width] for begin in range(start, count, width)]
    for dataset in (numbers, list(numbers)):
        assert batches(dataset, width, size, start=start, micro_batch_size=micro) == rest


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 200), st.integers(1, 12), st.integers(1, 4), st.none() | st.integers(1, 5))
def test_each_row_of_a_streamed_batch_walks_its_own_stretch(count, width, size, micro):
    found = batches(lb.Streams(TensorDataset(torch.arange(count))), width, size, micro_batch_size=micro)
    rows = [[batch[row] for batch in found if row < len(batch)] for row in range(len(found[0]))]
    assert rows == [stretch.tolist() for stretch in torch.arange(count).tensor_split(min(width, count))]


def test_the_order_follows_from_the_seed_and_the_pass():
    numbers = TensorDataset(torch.arange(30))
    orders = [
        str(batches(numbers, 30, data_pass=data_pass, seed=seed))
        for data_pass, seed in [(0, 0), (0, 0), (1, 0), (0, 1)]
    ]
    assert orders[0] == orders[1]
    assert len(set(orders)) == 3


def test_nested_subsets_are_sliced_like_the_samples_they_hold():
    subset = Subset(Subset(TensorDataset(torch.arange(30)), range(5, 25)), [7, -1, 0, 7, 3])
    assert batches(subset, 2) == batches([subset[index] for index in range(5)], 2)


class Rarely(Noisy):
    def __getitem__(self, index):
        return (super() if index == 11 else self.clean).__getitem__(index)


@pytest.mark.parametrize("augmented", [Noisy, Rarely])
def test_augmentation_follows_from_the_seed_the_pass_and_the_index(augmented):
    dataset = augmented(TensorDataset(torch.zeros(14, 4), torch.zeros(14)))

    def samples(width, **options):
        return sorted(sample for batch in batches(dataset, width, **options) for sample in batch)

    assert samples(14) == samples(1) == samples(4, size=3) == samples(5, micro_batch_size=2)
    assert samples(14, data_pass=1) != samples(14) != samples(14, seed=1)
    assert len(set(map(tuple, samples(14)))) == (14 if augmented is Noisy else 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_loader_workers_change_nothing_also_across_a_resume():
    task, options = Augmented(val=0, dropout=0.3), {"epochs": 2, "full_train": False}
    first = drive(task, halt=2, loader_workers=2, **options)
    same(drive(task, saved=first.saved, loader_workers=1, **options).weights, drive(task, **options).weights)


def test_a_tasks_random_split_is_the_same_for_every_split_and_seed():
    class Splitting(Blobs):
        def data(self, split, hp):
            part = random_split(self.splits["train"], [20, 5])[split == "val"]
            chosen.append(set(part.indices))
            return part

    chosen = []
    fit(Splitting(), epochs=1, seed=1), fit(Splitting(), epochs=1, seed=2)
    assert (chosen[0] & chosen[1], chosen[:2]) == (set(), chosen[2:])


def test_a_task_collates_samples_of_unequal_length():
    class Ragged(Blobs):
        def data(self, split, hp):
            return [torch.ones(length, 4) * length for length in range(1, 12)]

        def collate(self, samples):
            return {"x": pad_sequence(samples, batch_first=True)}

        def forward(self, model, batch):
            return model(batch["x"]).sum(-1) * 0 + batch["x"][..., 0]

        def losses(self, output, batch):
            return {"loss": lb.mean(output, batch["x"][..., 0] > 0)}

        scores = losses

    assert fit(Ragged(), epochs=1).metrics["val/loss"] == pytest.approx(506 / 66)


def test_changing_a_batch_in_place_never_reaches_the_dataset():
    class InPlace(Blobs):
        def forward(self, model, batch):
            return model(batch[0].add_(model[0].weight[0]))

    task = InPlace()
    fit(task, epochs=2)
    same({s: data.tensors for s, data in task.splits.items()}, {s: d.tensors for s, d in Blobs().splits.items()})


def test_nested_batches_move_to_a_device_and_keep_their_form():
    batch = moved({"x": [pack_sequence([torch.ones(2)]), ("name", torch.ones(1))]}, torch.device("meta"))
    packed, (name, tensor) = batch["x"]
    assert (packed.data.is_meta, packed.batch_sizes.is_cpu, name, tensor.is_meta) == (True, True, "name", True)


def test_unsigned_tokens_are_batched():
    tokens = torch.arange(9)
    assert batches(TensorDataset(tokens.to(torch.uint16)), 4) == batches(TensorDataset(tokens), 4)
