import pytest

from latebloom.errors import InputError
from latebloom.scaling.runs import read_runs
from latebloom.storage import events
from latebloom.storage.journal import Journal
from latebloom.storage.store import Store
from latebloom.storage.tables import write_tables

RUNS = [[1500, 2e6, 3.25], [30000, 4.5e7, 2.125]]
CLEAN = "set,model_size,tokens,loss\nweb,1500,2000000,3.25\nweb,30000,45000000,2.125\n"


@pytest.fixture
def read(tmp_path):
    def read(content, where=(), decimal=None):
        (tmp_path / "runs.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_runs(tmp_path / "runs.csv", ("model_size", "tokens", "loss"), where, "runs", decimal)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("web", "wéb").encode("cp1252"),
        CLEAN.replace(",", ";").replace(".", ","),
        "Runs, May\n\n" + CLEAN.replace("\nweb", "\n,,,\n\nweb"),
        "sep=;\nLOSS ; Model Size;Tokens\n2,125;30.000;45.000.000\n3,25;1.500;2.000.000\n",
        "model_size;tokens;loss\n1\u00a0500;2,00E+06;3,250\n30 000;4,5E+07;2,125\n",
        'model_size,tokens,loss\n"1,500","2,000,000",3.250\n"30,000","45,000,000",2.125\n',
        "model_size,tokens,loss\n1500,2e6,3.250\nmodel_size,tokens,loss\n30000,45e6,2.125\n",
        'set, model_size, tokens, loss\n"a, ""b""" , "1,500", 2e6, 3.25,,\r "c,d", 30000, 45e6, "2.125',
    ],
)
def test_a_spreadsheets_csv_reads_like_the_clean_one(read, content):
    runs = read(content)
    assert (runs.kept.tolist(), runs.notes) == (RUNS, [])


@pytest.mark.parametrize("label", ["wéb", "ÉÀ", "5 €"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("", "cp1252"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_a_label_is_the_same_in_every_encoding(read, label, mark, encoding):
    content = mark + CLEAN.replace("web", label) + "other,1,1,1\n"
    assert read(content.encode(encoding), [f"set={label}"]).kept.tolist() == RUNS


def test_another_windows_code_page_keeps_its_numbers_and_dashes(read):
    content = CLEAN.replace("web", "síť") + "web,9,9,\N{EN DASH}\n"
    runs = read(content.encode("cp1250"))
    assert runs.kept.tolist() == RUNS and "line 4" in runs.notes[0]


@pytest.mark.parametrize(
    ("extra", "note"),
    [("Total,31500,47000000,5.375", '"Total"'), ("web,9,9,NaN", "line 4"), ("web,9,9", "shorter than the header")],
)
def test_a_row_that_is_no_run_is_left_out_by_name(read, extra, note):
    runs = read(CLEAN + extra)
    assert runs.kept.tolist() == RUNS and note in runs.notes[0]


def test_an_ambiguous_decimal_mark_is_named_and_can_be_settled(read):
    content = "model_size;tokens;loss\n1500;2000000;3,250\n30000;45000000;2,125\n"
    with pytest.raises(InputError, match=r'line 2: loss is "3,250", which could be 3250 or 3\.25.*--decimal'):
        read(content)
    assert read(content, decimal=",").kept.tolist() == RUNS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("1,2,3\n4,5,6\n", "no header"),
        ("model_size,tokens,loss\n", "no rows"),
        (CLEAN.replace("tokens", "token"), 'no column "tokens". Did you mean "token"'),
        (CLEAN.replace("set", "loss"), "columns 1 and 4"),
        (CLEAN.replace("3.25", "3,25"), "line 2 has 5 cells"),
        (CLEAN.replace("30000", "30k"), 'line 3: model_size is "30k"'),
        ('"Runs,\nMay"\n\n' + CLEAN.replace("web", '"w\r\neb"', 1).replace("30000", "30k"), "line 7: model_size"),
        (CLEAN.replace("web", '"web', 1), "line 2: a quote runs on"),
        (b"PK\x03\x04\x00\x00", "Save a workbook as CSV"),
        pytest.param("a," * 70_000, "over 65,536 cells in a row", id="too wide"),
        (b"PAR1 torn", "cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_conditions_choose_rows_and_keep_larger_runs_of_the_same_kind_aside(read):
    content = CLEAN + "code,1500,2e6,oops\ncode,1e6,1e9,1\nWeb,1e6,1e9,1.5\nweb,10,10,9\nweb.,1500,2e6,3\n"
    runs = read(content, ["model_size < 1e6", "set=web", "tokens>=2e6"])
    assert (runs.kept.tolist(), runs.larger.tolist()) == (RUNS, [[1e6, 1e9, 1.5]])
    assert "'web.'" in runs.notes[0]
    assert read(CLEAN, ["tokens!=2e6"]).kept.tolist() == RUNS[1:]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("set", "is not a column, one of"),
        ("tokens<10**9", "needs a number"),
        ("set=wbe", 'leaves no rows.*Did you mean "web"'),
        ("set<3", 'set is "web"'),
    ],
)
def test_a_bad_condition_is_refused(read, where, message):
    with pytest.raises(InputError, match=message):
        read(CLEAN, [where])


def record_sweep(folder, mode="min"):
    journal = Journal(Store(folder))
    sweep = {"name": folder.name, "metric": "val/loss", "mode": mode, "resources": {"workers": 1}}
    journal.append(events.SweepOpened(id="one", sweep=sweep, task={}, environment={}))
    trials = [
        ("improves", 10, [4.0, 3.0], "max_epochs", None),
        ("overfits", 20, [2.0, 2.5], "max_epochs", None),
        ("fails", 30, [1.0], "diverged", None),
        ("rerun", 20, [1.9], "max_epochs", "overfits"),
        ("pruned", 40, [5.0], "pruned", None),
    ]
    for name, size, losses, reason, of in trials:
        journal.append(events.TrialSampled(trial=name, point={}, params={}, loop={}, origin="sampler", rerun_of=of))
        journal.append(events.TrialStarted(trial=name, until=2))
        journal.append(events.ModelBuilt(trial=name, parameters=size, params={}))
        for epoch, loss in enumerate(losses, 1):
            facts = {"epoch": epoch, "step": epoch, "samples": 100 * epoch, "seconds": 1.0}
            journal.append(events.Evaluated(trial=name, **facts, metrics={"val/loss": loss, "val/bits": 2 * loss}))
        journal.append(events.TrialEnded(trial=name, reason=reason, detail=""))
    journal.close()
    write_tables(journal.state)


@pytest.mark.parametrize("given", ["sizes", "{}/sizes", "{}/sizes/trials.parquet"])
def test_a_sweep_pairs_each_best_loss_with_the_samples_seen_by_then(tmp_path, given):
    record_sweep(tmp_path / "sizes")
    runs = read_runs(given.format(tmp_path), [None] * 3, [], str(tmp_path), None)
    assert runs.kept.tolist() == [[10, 200, 3], [20, 100, 2], [40, 100, 5]]
    assert "left out 1 of 4 trials" in runs.notes[0] and "partway" in runs.notes[1]


def test_a_sweep_offers_its_other_metrics_and_columns(tmp_path):
    record_sweep(tmp_path / "sizes")
    runs = read_runs("sizes", [None, None, "val/bits"], ["reason=max_epochs"], str(tmp_path), None)
    assert runs.kept.tolist() == [[10, 200, 6], [20, 100, 4]]


def test_a_maximised_metric_and_an_unknown_sweep_are_refused(tmp_path):
    record_sweep(tmp_path / "sizes", "max")
    with pytest.raises(InputError, match="maximises"):
        read_runs("sizes", [None] * 3, [], str(tmp_path), None)
    with pytest.raises(InputError, match='Did you mean "sizes"'):
        read_runs("szes", [None] * 3, [], str(tmp_path), None)
