"""Functions and commands on the ranks of a real TorchTrainer."""

import json

import pytest
import torch

import latebloom as lb
from support.checks import assert_whole, mlflow_runs
from support.own_code import log_of, own_sweep, values, was_resumed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

LOOP = """
import os

import latebloom as lb
import torch
import torch.distributed as dist


def train(trial, prepare=None):
    import ray.train.torch

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    assert (dist.get_world_size(), int(os.environ["LOCAL_RANK"])) == (2, rank)
    if trial.params.lr > 1 and rank:
        raise ValueError("only on one rank")
    model = (prepare or ray.train.torch.prepare_model)(torch.nn.Linear(3, 1))
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    optimizer = torch.optim.SGD(model.parameters(), trial.params.lr, momentum=0.9)
    own = torch.Generator().manual_seed(rank)
    for epoch in trial.epochs(model=model, optimizer=optimizer, own=own):
        optimizer.zero_grad()
        model(torch.randn(4, 3, generator=own)).square().mean().backward()
        optimizer.step()
        print("epoch", epoch)
        if rank == 0:
            trial.report({"val/loss": model.module.weight.square().sum()})
    dist.destroy_process_group()
"""


def alone(lr, epochs):
    """Both ranks' batches in one process."""
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    generators = [torch.Generator().manual_seed(rank) for rank in range(2)]
    for _ in range(epochs):
        optimizer.zero_grad()
        model(torch.cat([torch.randn(4, 3, generator=own) for own in generators])).square().mean().backward()
        optimizer.step()
        yield model.weight.square().sum().item()


@pytest.mark.parametrize("kind", ["function", "command"])
def test_two_ranks_train_and_pause_like_one_process(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop.py").write_text(LOOP)
    script = LOOP.replace("    import ray.train.torch\n", "")
    (tmp_path / "script.py").write_text(script + "train(lb.current_trial(), torch.nn.parallel.DistributedDataParallel)")
    code = "loop.py:train" if kind == "function" else ["python", "script.py"]
    rates = [0.1, 0.001, 0.03] + [2] * (kind == "command")
    sweep = own_sweep(code, {"lr": {"grid": rates}}, 4, {"scheduler": "promote"}, resources={"workers": 2})
    result = lb.search(sweep)
    assert was_resumed(result) and result.best.epochs == 4
    assert_whole(tmp_path / "runs", "s", trials=len(rates))
    for trial in result.trials[:3]:
        assert values(trial) == pytest.approx(list(alone(trial.params["lr"], trial.epochs)), rel=1e-5)
        assert log_of(tmp_path, trial.name).count("rank 1: epoch") == trial.epochs
    assert all("only on one rank" in trial.detail for trial in result.trials[3:])
    weight = result.best.load_model(task=torch.nn.Linear(3, 1)).weight
    assert weight.square().sum().item() == result.best.best_value
    files = json.loads((tmp_path / "runs/s/trials/t0001/epoch_1/manifest.json").read_text())["files"]
    assert "rank_1.state.pt" in files and "rank_1.model.pt" not in files
    client, parent, runs = mlflow_runs(tmp_path / "runs", "s")
    assert client.list_artifacts(runs[result.best.name].info.run_id, "checkpoints/best")
    assert not parent.data.tags["model"]
