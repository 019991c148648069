"""A table costs memory in proportion to its file, and no work is spent on cells that nothing needs."""

import csv
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from latebloom.cli.scale_fit import fit
from latebloom.errors import InputError
from latebloom.replay.curves import read_curves
from latebloom.scaling.runs import read_runs
from support.effort import lines_run

RUNS = [[1500, 2e6, 3.25], [30000, 4.5e7, 2.125]]
CLEAN = "set,n,d,l\na,1500,2e6,3.25\na,30000,45e6,2.125\n"


def read(table, *where):
    return read_runs(table, "ndl", where, "runs", None)


def write_csv(tmp_path, text):
    (tmp_path / "runs.csv").write_text(text)
    return tmp_path / "runs.csv"


def write_parquet(path, columns):
    pq.write_table(pa.table(columns), path)
    return path


def with_peak_bytes(work):
    work()  # Imports are not the table's cost.
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_long_csv_takes_a_few_times_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr("latebloom.scaling.table_file.MAX_BYTES", 2_000_000)  # Reading reserves this much, untouched.
    path = write_csv(tmp_path, CLEAN + "b,123456789,12345678901,2.34567\n" * 60_000)
    runs, peak = with_peak_bytes(lambda: read(path, "set=a"))
    assert runs.kept.tolist() == RUNS and peak < 8 * path.stat().st_size


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_wide_tables_leave_the_process_small(tmp_path):
    """In a process of its own, as tracemalloc does not see what pyarrow allocates."""
    names = ",".join(f"c{n}" for n in range(20_000))
    write_csv(tmp_path, CLEAN.replace("l\n", f"l,{names}\n") + "b,1,1,1\n" * 5000)
    rows = np.arange(50_000)
    unused = dict.fromkeys((f"weight_norm/{n}" for n in range(1000)), pa.nulls(len(rows), pa.float64()))
    used = {"config_id": rows // 100, "epoch": rows % 100, "n": rows + 1, "d": rows + 1, "l": rows + 1}
    write_parquet(tmp_path / "t.parquet", used | unused)
    script = """
from latebloom.replay.curves import read_curves
from latebloom.scaling.runs import read_runs
print(len(read_runs("runs.csv", "ndl", ["set=a"], "runs", None).kept))
print(len(read_runs("t.parquet", "ndl", ["config_id=7"], "runs", None).kept))
print(len(read_curves("t.parquet", "l", "min").curves))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True, timeout=120)
    *counts, kilobytes = map(int, output.stdout.split())
    assert counts == [2, 100, 500] and kilobytes < 300_000


def test_records_with_keys_of_their_own_are_not_filled_out_to_a_grid():
    records = [{"n": 1.0 + n, "d": 2.0, "l": 3.0, f"note{n}": "x"} for n in range(1500)]
    runs, peak = with_peak_bytes(lambda: read(records))
    assert len(runs.kept) == 1500 and peak < 1500 * 1000


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize(("loss", "message"), [("l", "the limit is 2,000"), ("other", 'no column "l"')])
def test_a_refusal_does_not_wait_for_the_rest_of_the_rows(tmp_path, kind, loss, message):
    def refusal(rows):
        if kind == "csv":
            path = write_csv(tmp_path, f"n,d,{loss}\n" + "1,1,1\n" * rows)
        else:
            path = write_parquet(tmp_path / "t.parquet", dict.fromkeys(["n", "d", loss], np.ones(rows)))

        def refuse():
            with pytest.raises(InputError, match=message):
                read(path)

        return lines_run(refuse)

    few = refusal(2001)
    assert refusal(200_000) < 1.5 * few


def test_rows_without_a_value_do_not_count_towards_the_limit(tmp_path):
    runs = read(write_csv(tmp_path, CLEAN + "a,1,1,\n" * 12_000))
    assert runs.kept.tolist() == RUNS and "line 4, line 5, line 6, line 7, line 8 and 11995 more" in runs.notes[0]


def test_a_small_file_that_unpacks_to_too_many_rows_is_refused(tmp_path):
    path = write_parquet(tmp_path / "t.parquet", {"n": pa.nulls(10_000_001)})
    for reader in (read, lambda path: read_curves(path, "n", "min")):
        with pytest.raises(InputError, match="10,000,001 rows, and the limit is 10,000,000"):
            reader(path)


def test_too_many_parameter_values_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("latebloom.replay.curves.MAX_PARAMETER_VALUES", 5)
    path = write_parquet(tmp_path / "t.parquet", dict.fromkeys(["config_id", "epoch", "l", "hp_a", "hp_b"], (1, 2, 3)))
    with pytest.raises(InputError, match="2 parameters for each of 3 configurations"):
        read_curves(path, "l", "min")


def test_of_very_many_larger_runs_an_even_spread_tests_the_law():
    sizes = np.arange(1.0, 20_002)
    runs = read({"n": sizes, "d": sizes, "l": sizes}, "n<3")
    assert len(runs.larger) == 10_000 and runs.larger[[0, 1, -1], 0].tolist() == [3, 5, 20_001]
    assert "of 19,999 larger runs" in runs.notes[0]


def test_a_long_cell_is_read_and_the_csv_modules_limit_is_put_back(tmp_path):
    limit = csv.field_size_limit()
    runs = read(write_csv(tmp_path, CLEAN.replace("a,", "x" * 200_000 + ",", 1)))
    assert runs.kept.tolist() == RUNS and csv.field_size_limit() == limit


def test_messages_stay_short_however_large_the_table(tmp_path):
    assert len(read(write_csv(tmp_path, CLEAN + "Total,1,1,1\n" * 500)).notes) == 21
    with pytest.raises(InputError, match='no column "n"') as refusal:
        read([{f"column{n}": 1 for n in range(2000)}])
    assert len(str(refusal.value)) < 1100


@pytest.mark.slow
def test_a_forecast_that_the_runs_do_not_determine_is_not_printed_as_a_figure(tmp_path):
    """With beta at 0.01, the best data for a size grows as its 80th power."""
    rows = [(n, d, 1 + 400 / n**0.8 + 3 / d**0.01) for n in (1e3, 1e4, 1e5, 1e6) for d in (1e3, 1e5, 1e7, 1e9)]
    path = write_csv(tmp_path, "n,d,l\n" + "".join(f"{n},{d},{loss}\n" for n, d, loss in rows))
    app = typer.Typer()
    app.command()(fit)
    arguments = [str(path), "--size", "n", "--data", "d", "--loss", "l", "--forecast", "1e6"]
    printed = CliRunner().invoke(app, arguments).output
    assert "d: not determined by these runs" in printed and "--forecast SIZE:DATA" in printed
    answer = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).output)
    assert answer["forecasts"][0]["data"] > 1e30 and "do not determine" in answer["warnings"][-1]
