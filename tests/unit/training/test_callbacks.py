"""Events, callback state, and the three shipped callbacks."""

import csv
import signal

import pytest
import torch

import latebloom as lb
from support.loop_tasks import Blobs, Poisoned, StopAt, build, drive, fit

EVENTS = [name for name in vars(lb.Callback) if name.startswith(("on_", "before_", "after_"))]


class Diary(lb.Callback):
    def __init__(self):
        self.events = []


for _name in EVENTS:
    setattr(Diary, _name, lambda self, value, name=_name: self.events.append((name.removeprefix("on_"), value)))


def assert_paired(diary):
    opened = []
    for event, _ in diary.events:
        what, _, edge = event.rpartition("_")
        if edge == "start":
            opened.append(what)
        elif edge == "end":
            assert opened.pop() == what
    assert diary.events
    assert not opened


def test_the_order_of_events(tmp_path):
    diary = Diary()
    fit(Blobs(train=8, val=3), epochs=1, full_train=False, dir=tmp_path, callbacks=[diary])
    assert " ".join(event for event, _ in diary.events) == (
        "fit_start epoch_start train_start batch_start before_update batch_end train_end "
        "eval_start batch_start batch_end eval_end evaluation epoch_end after_checkpoint fit_end"
    )
    told = dict(diary.events)
    assert told["batch_end"] == lb.Step("val", 1, 1, 3, told["batch_end"].metrics)
    assert told["batch_end"].metrics["loss"] == told["evaluation"].metrics["val/loss"]
    assert (told["after_checkpoint"].path, told["fit_end"].reason) == (str(tmp_path / "epoch_1"), "max_epochs")


def test_events_stay_paired_wherever_a_trial_is_interrupted():
    for halt in range(1, 18):
        diary = Diary()
        drive(Blobs(), epochs=2, eval_at_start=True, halt=halt, callbacks=[diary])
        assert_paired(diary)


@pytest.mark.parametrize(("task", "stop"), [(Poisoned(call=6), 99), (Blobs(), 6), (Blobs(), 8)])
def test_events_stay_paired_when_a_trial_diverges_or_is_stopped(task, stop):
    diary = Diary()
    fit(task, epochs=3, callbacks=[diary, StopAt(stop)])
    assert_paired(diary)


@pytest.mark.parametrize("event", [name for name in EVENTS if name != "on_fit_end"])
def test_any_event_can_stop_the_trial(event, tmp_path):
    def stop(self, value):
        raise lb.Stop("mine")

    result = fit(Blobs(), epochs=40, dir=tmp_path, callbacks=[type("Mine", (lb.Callback,), {event: stop})()])
    assert result.reason == "mine"
    assert result.epochs == 1 or event == "after_checkpoint"


def test_an_error_reaches_the_caller_and_the_callbacks():
    class Broken(Blobs):
        def losses(self, output, batch):
            raise ZeroDivisionError("mine")

    diary = Diary()
    with pytest.raises(ZeroDivisionError):
        fit(Broken(), epochs=1, callbacks=[diary])
    ending = dict(diary.events)["fit_end"]
    assert (ending.reason, ending.detail) == ("error", "ZeroDivisionError after step 0: mine")


def test_callbacks_of_one_class_each_get_their_own_state_back(tmp_path):
    class Count(lb.Callback):
        def __init__(self, by):
            self.by, self.total = by, torch.zeros(())

        def on_epoch_end(self, epoch):
            self.total += self.by

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    class Counted(Blobs):
        def callbacks(self, hp):
            self.count = Count(1)
            return [self.count]

    for epochs in (3, 5):
        task, count = Counted(), Count(10)
        fit(task, epochs=epochs, dir=tmp_path, callbacks=[count])
    assert (task.count.total, count.total) == (5, 50)


def test_recording_per_epoch_asks_for_no_batch_events():
    assert not build(Blobs(), epochs=1, callbacks=[lb.Statistics(), lb.Progress()]).callback_list.wants("on_batch_end")


def rows_in(path):
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert all(None not in row and None not in row.values() for row in rows)
    return [{key: value for key, value in row.items() if "second" not in key} for row in rows]


def test_by_default_fit_keeps_statistics_shows_progress_and_writes_a_log(tmp_path, capsys):
    result = lb.fit(Blobs(), epochs=2, dir=tmp_path)
    logged = [(int(row["epoch"]), float(row["val/loss"])) for row in rows_in(tmp_path / "log.csv")]
    assert logged == [(row["epoch"], row["val/loss"]) for row in result.history]
    out, err = capsys.readouterr()
    assert (out, err.splitlines()[-1]) == ("", "max_epochs: trained all 2 epochs.")
    assert f"epoch 2/2  step 2  val/loss {result.metrics['val/loss']:.4g}" in err


def test_the_defaults_can_be_removed(tmp_path, capsys):
    result = lb.fit(Blobs(), epochs=1, dir=tmp_path, callbacks=[])
    assert (result.history, capsys.readouterr().err, (tmp_path / "log.csv").exists()) == ([], "", False)


def test_a_metric_that_appears_late_gets_its_column(tmp_path):
    class Late(Blobs):
        def evaluate(self, model, split, evaluator):
            return evaluator.score(split) | ({'odd, "name"': 7} if evaluator.epoch == 2 else {})

    fit(Late(), epochs=3, callbacks=[lb.CsvLog(tmp_path / "deep" / "log.csv")])
    assert [row['val/odd, "name"'] for row in rows_in(tmp_path / "deep" / "log.csv")] == ["", "7.0", ""]


class Break(lb.Callback):
    """A Ctrl-C or a crash at the start of the n-th batch of any phase."""

    def __init__(self, batch, crash):
        self.left, self.crash = batch, crash

    def on_batch_start(self, phase):
        self.left -= 1
        if not self.left:
            if self.crash:
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("batch", [22, 25, 28])
@pytest.mark.slow
def test_a_resume_repeats_no_row(batch, crash, tmp_path):
    def run(name, *more):
        callbacks = [lb.Statistics("batch"), lb.CsvLog(per="batch"), *more]
        return fit(Blobs(dropout=0.3), epochs=4, dir=tmp_path / name, callbacks=callbacks)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            run("broken", Break(batch, crash))
    finally:
        signal.signal(signal.SIGINT, before)
    with (tmp_path / "broken/log.csv").open("a") as file:
        file.write("3,9,tra")
    assert len(run("broken").history) == len(run("whole").history) == 4 * (4 + 2 + 4 + 1)
    assert rows_in(tmp_path / "broken/log.csv") == rows_in(tmp_path / "whole/log.csv")


def test_a_stops_reason_and_detail_become_text():
    ending = lb.Stop(404, ValueError("no data")).ending
    assert (ending.reason, ending.detail) == ("404", "no data")
