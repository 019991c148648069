"""Models of many tensors, and values that Parquet has no place for."""

import datetime
import json
import math
import os
import random
import tracemalloc

import pyarrow.parquet as pq
import pytest

import latebloom as lb
from latebloom.storage import tables
from latebloom.storage.events import Evaluated, TrialEnded, TrialSampled, TrialStarted, encode_event
from latebloom.storage.journal import Journal
from latebloom.storage.record_files import RecordReader, write_record_file
from latebloom.storage.state import SweepState, fold, read_state
from latebloom.storage.store import Store
from latebloom.storage.tables import write_tables
from latebloom.storage.trial_logs import write_logs
from support.checks import table
from support.searches import search_locally, sweep_of
from support.tasks import Line

LATIN = os.fsdecode(b"caf\xe9.png")


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    state = search_locally(tmp_path_factory.mktemp("runs"), sweep_of(epochs=1, search={"trials": 1})).state
    return next(RecordReader(state.folder).read())


def begun(trial, params=None, seed=0):
    sampled = TrialSampled(
        trial=trial, point={}, params=params or {}, loop={"seed": seed}, origin="first", rerun_of=None
    )
    return [sampled, TrialStarted(trial=trial, until=9)]


def evaluated(trial, epoch, metrics):
    return Evaluated(trial=trial, epoch=epoch, step=epoch, samples=epoch, seconds=1, metrics=metrics)


def wide(trial, epoch, tensors):
    draw = random.Random(f"{trial} {epoch}").random
    norms = {f"weight_norm/encoder.layers.{number}.attention.weight": draw() for number in range(tensors)}
    return evaluated(trial, epoch, {"val/loss": draw(), **norms, "weight_norm/total": draw()})


def store(folder, events, packed):
    if packed:
        journal = Journal(folder)
        for event in events:
            journal.append(event)
        journal.close()
    else:  # as format 1 has them
        write_record_file(folder, 1, [encode_event(event) for event in events])


@pytest.mark.parametrize("packed", [True, False])
def test_every_norm_reaches_the_table_and_the_history_to_the_last_digit(tmp_path, monkeypatch, opened, packed):
    monkeypatch.setattr(tables, "_GROUP_CELLS", 1)
    monkeypatch.setattr(tables, "_FEWEST_GROUP_ROWS", 3)
    sizes = {"t0001": [3, 3, 5, 5], "t0002": [4, 4, 0, 4]}  # A callback may add a layer.
    given = [wide(trial, epoch + 1, sizes[trial][epoch]) for epoch in range(4) for trial in sizes]
    store(Store(tmp_path / "s"), [opened, *begun("t0001"), *begun("t0002"), *given], packed)
    write_tables(read_state(Store(tmp_path), "s"))
    rows = {(row["trial"], row["epoch"]): row for row in table(tmp_path, "s", "metrics")}
    histories = {trial.name: trial.history for trial in lb.load("s", tmp_path).trials}
    assert len(rows) == len(given)
    for event in given:
        for row in (rows[event.trial, event.epoch], histories[event.trial][event.epoch - 1]):
            assert {name: value for name, value in row.items() if "/" in name and value is not None} == event.metrics


@pytest.mark.parametrize("packed", [True, False])
def test_a_norm_costs_about_its_eight_bytes_in_memory_and_in_the_record(tmp_path, monkeypatch, opened, packed):
    monkeypatch.setattr("latebloom.storage.record_files._PIECE_BYTES", 2**16)
    norms = 300 * 300
    store(Store(tmp_path), [opened, *begun("t0001"), *(wide("t0001", epoch, 300) for epoch in range(300))], packed)
    tracemalloc.start()
    try:
        state = fold(RecordReader(Store(tmp_path)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(state.trials["t0001"].evaluations) == 300 and peak < 20 * norms
    if packed:
        assert sum(path.stat().st_size for path in tmp_path.glob("record/*")) < 13 * norms


def test_norms_without_their_names_are_refused(tmp_path):
    line = json.loads(encode_event(evaluated("t0001", 1, {}))) | {"norms": "AAAAAAAAAAA="}
    write_record_file(Store(tmp_path), 1, [json.dumps(line)])
    with pytest.raises(lb.InputError, match=r"jsonl:2 is not a valid event \(its norms"):
        list(RecordReader(Store(tmp_path)).read())


def test_a_sweep_can_rank_by_one_tensors_norm(tmp_path):
    name = next(f"weight_norm/{name}" for name, _ in lb.fit(Line(), epochs=1, callbacks=[]).model.named_parameters())
    search_locally(tmp_path, sweep_of(epochs=2, metric=name, mode="min", search={"trials": 2, "scheduler": "none"}))
    result = lb.load("s", tmp_path)
    assert result.best.best_value == min(row[name] for row in table(tmp_path, "s", "metrics"))
    weight = result.best.load_model(task=Line()).get_parameter(name.removeprefix("weight_norm/"))
    assert result.best.best_value == pytest.approx(weight.square().mean().sqrt().item())


@pytest.mark.parametrize("wanted", [True, False])
def test_mlflow_is_sent_each_norm_if_the_sweep_asks(tmp_path, opened, wanted):
    from latebloom.tracking.run_data import trial_metrics

    event = wide("t0001", 1, 3)
    store(Store(tmp_path / "s"), [opened, *begun("t0001"), event], packed=True)
    state = read_state(Store(tmp_path), "s")
    state.sweep["tracking"]["weight_norms"] = wanted
    sent = {metric.key: metric.value for metric in trial_metrics(state, state.trials["t0001"], 0)}
    assert (event.metrics.items() <= sent.items()) == wanted and "weight_norm/total" in sent


@pytest.mark.parametrize("packed", [True, False])
def test_the_name_of_a_latin_1_file_may_stand_anywhere(tmp_path, opened, packed):
    events = [
        opened,
        *begun("t0001", {LATIN: LATIN, "files": [LATIN]}),
        evaluated("t0001", 1, {"val/loss": 1.0, f"val/{LATIN}": math.nan, f"weight_norm/{LATIN}": 2.0}),
        TrialEnded(trial="t0001", reason=LATIN, detail=f"cannot open {LATIN}", traceback=f'File "{LATIN}"'),
    ]
    folder = tmp_path / LATIN
    store(Store(folder), events, packed)
    state = fold(RecordReader(Store(folder)))
    write_tables(state)
    write_logs(state, state.trials.values())
    shown = r"caf\udce9.png"
    with (folder / "trials.parquet").open("rb") as trials, (folder / "metrics.parquet").open("rb") as metrics:
        [trial], [row] = pq.read_table(trials).to_pylist(), pq.read_table(metrics).to_pylist()
    assert (trial["detail"], trial[f"params/{shown}"]) == (f"cannot open {shown}", shown)
    assert json.loads(trial["params/files"]) == [LATIN]
    assert math.isnan(row[f"val/{shown}"]) and row[f"weight_norm/{shown}"] == 2
    assert f'cannot open {shown}: File "{shown}"' in (folder / "trials/t0001/log.txt").read_text()


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ([10**400, 1], [str(10**400), "1"]),
        ([2**70 + 1, 0.5], [str(2**70 + 1), "0.5"]),
        ([2**63, None], [2.0**63, None]),
        ([True, 1], ["true", "1"]),
        ([math.inf, 1], [math.inf, 1.0]),
        ([math.nan, "auto"], ["NaN", "auto"]),
        ([[{1: "a", None: 2}], {}], ['[{"1": "a", "null": 2}]', "{}"]),
        ([datetime.date(2020, 1, 2), [{(1, 2): 3}]], ['"2020-01-02"', "[{(1, 2): 3}]"]),
    ],
)
def test_a_column_of_any_values_loses_none(tmp_path, opened, given, stored):
    state = SweepState(Store(tmp_path / "s"))
    for event in [opened, *begun("t0001", {"x": given[0]}, seed=2**64), *begun("t0002", {"x": given[1], "y": {1: 2}})]:
        state.apply(event)
    write_tables(state)
    rows = table(tmp_path, "s", "trials")
    assert [row["params/x"] for row in rows] == stored
    assert (rows[0]["seed"], rows[1]["params/y.1"]) == (2**64, 2)
    assert table(tmp_path, "s", "metrics") == []
