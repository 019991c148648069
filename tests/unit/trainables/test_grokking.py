import itertools
import runpy
from pathlib import Path

import pytest
import torch
from latebloom.trainables.grokking import Grokking
from latebloom.trainables.grokking.optimizer import adamw
from latebloom.trainables.grokking.tables import table

import latebloom as lb

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "grokking_step.py"))
TINY = {"modulus": 11, "width": 16, "heads": 2}

HOLDS = {
    "x+y": lambda x, y, z: x + y - z,
    "x-y": lambda x, y, z: z + y - x,
    "x*y": lambda x, y, z: x * y - z,
    "x/y": lambda x, y, z: z * y - x,
    "x/y_or_x-y": lambda x, y, z: z * y - x if y % 2 else z + y - x,
    "x^2+y^2": lambda x, y, z: x * x + y * y - z,
    "x^2+xy+y^2": lambda x, y, z: (x + y) ** 2 - x * y - z,
    "x^2+xy+y^2+x": lambda x, y, z: (x + y) ** 2 - x * y + x - z,
    "x^3+xy": lambda x, y, z: x * (x * x + y) - z,
    "x^3+xy^2+y": lambda x, y, z: x * (x * x + y * y) + y - z,
}


def equations(operands, answers):
    return [(x, y, z) for (x, y), z in zip(operands.tolist(), answers.tolist(), strict=True)]


@pytest.mark.parametrize("operation", HOLDS)
def test_every_modular_equation_is_true(operation):
    rows = equations(*table(operation, 13))
    assert len(set(rows)) == 13 * (12 if operation == "x/y" else 13)
    assert all(0 <= z < 13 and HOLDS[operation](x, y, z) % 13 == 0 for x, y, z in rows)


@pytest.mark.parametrize(
    ("operation", "image"),
    [
        ("s5_xy", lambda x, y, i: x[y[i]]),
        ("s5_xyx^-1", lambda x, y, i: x[y[x.index(i)]]),
        ("s5_xyx", lambda x, y, i: x[y[x[i]]]),
    ],
)
def test_every_permutation_equation_is_true(operation, image):
    s5, rows = list(itertools.permutations(range(5))), equations(*table(operation, 97))
    assert len(rows) == 120 * 120
    assert all(s5[z] == tuple(image(s5[x], s5[y], i) for i in range(5)) for x, y, z in rows)


def test_splits_partition_the_table_and_only_training_answers_are_noisy():
    hp = Grokking.Params(operation="x+y", modulus=10, train_fraction=0.4, label_noise=0.25)
    train, val = (equations(*Grokking().data(split, hp).tensors) for split in ("train", "val"))
    assert (len(train), len(val), len({row[:2] for row in train + val})) == (40, 60, 100)
    assert [sum((x + y) % 10 != z for x, y, z in rows) for rows in (train, val)] == [10, 0]


def test_the_batch_is_at_most_512_and_half_the_training_set_unless_given():
    task = Grokking()
    assert task.derived_params(Grokking.Params()) == {"batch_size": 512}
    assert task.derived_params(Grokking.Params(modulus=13)) == {"batch_size": 39}
    assert task.derived_params(Grokking.Params(batch_size=32)) == {}


@pytest.mark.parametrize(("layers", "operator_token"), [(1, False), (2, True), (3, False)])
@pytest.mark.parametrize("dropout", [0, 1e-12])
def test_the_lean_model_has_the_logits_and_gradients_of_a_plain_one(layers, operator_token, dropout):
    torch.manual_seed(0)
    lean = Grokking().model(Grokking.Params(**TINY, layers=layers, operator_token=operator_token, dropout=dropout))
    plain, operands = BENCHMARK["PlainTransformer"](lean), torch.randint(11, (50, 2))
    torch.testing.assert_close(lean(operands), plain(operands))
    for model in (lean, plain):
        model(operands).square().mean().backward()
    torch.testing.assert_close(lean.embedding.weight.grad, plain.embedding.weight.grad)


def test_decay_toward_the_initial_weights_shrinks_the_distance_to_them():
    weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
    optimizer = adamw([weight], 0.1, (0.9, 0.98), 2.0, toward_initial=True)
    weight.data += 1
    weight.grad = torch.zeros(2)
    optimizer.step()
    torch.testing.assert_close(weight.data, torch.tensor([1.8, -1.2]))


def test_update_noise_has_the_stated_size_and_ignores_a_workers_own_stream():
    def noise(worker):
        weight = torch.nn.Parameter(torch.ones(10_000))
        optimizer = adamw([weight], 0.1, (0.9, 0.98), 0.0, update_noise=0.5)
        torch.manual_seed(worker)
        weight.grad = torch.zeros(10_000)
        for _ in range(4):
            optimizer.step()
        return weight.data - 1

    assert torch.equal(noise(0), noise(1))
    assert noise(0).std() == pytest.approx(0.1 * 0.5 * 4**0.5, rel=0.03)


def test_weight_noise_is_for_training_only_and_leaves_the_weights():
    task, batch = Grokking(), [torch.tensor([[1, 2]])]
    task.hp = Grokking.Params(**TINY, weight_noise=0.1)
    model = task.model(task.hp)
    clean = model(batch[0])
    assert not torch.allclose(task.forward(model.train(), batch), clean)
    assert torch.equal(task.forward(model.eval(), batch), clean)


def test_resume_matches_an_uninterrupted_run_with_every_regulariser(tmp_path):
    params = TINY | {"dropout": 0.1, "weight_noise": 0.01, "update_noise": 1, "decay_toward": "initial"}
    whole = lb.fit(Grokking(), params, epochs=3, steps_per_epoch=3, callbacks=[])
    lb.fit(Grokking(), params, epochs=1, steps_per_epoch=3, callbacks=[], dir=tmp_path)
    resumed = lb.fit(Grokking(), params, epochs=3, steps_per_epoch=3, callbacks=[], dir=tmp_path)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("params", "message"),
    [({"modulus": 91}, "prime"), ({"operation": "plus"}, r"x\+y"), ({"width": 30}, "multiple of heads")],
)
def test_impossible_parameters_are_named(params, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(Grokking(), params, epochs=1)


@pytest.mark.slow
def test_validation_accuracy_follows_long_after_training_accuracy():
    params = {"modulus": 31, "train_fraction": 0.6, "layers": 1, "width": 48, "operator_token": False}
    result = lb.fit(
        Grokking(),
        params | {"lr": 0.012, "weight_decay": 0.6},
        metric="val/accuracy",
        mode="max",
        epochs=100,
        steps_per_epoch=40,
        stop={"target": 0.99},
        callbacks=[lb.Statistics()],
    )
    assert result.reason == "target_reached"
    assert next(row for row in result.history if row.get("full_train/accuracy", 0) > 0.99)["val/accuracy"] < 0.5
