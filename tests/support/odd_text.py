"""Seeded odd text and values, and a sweep that is made of them taken through every command's code."""

import io
import json
import math
import os
import random
from contextlib import redirect_stdout

import pyarrow.parquet as pq

import latebloom as lb
from latebloom.cli import check, results
from latebloom.cli.printing import escape_what_cannot_be_printed
from latebloom.config.overrides import as_yaml
from latebloom.config.sweep_file import one_configuration, read_sweep
from latebloom.errors import SearchError
from latebloom.results.report.page import render
from latebloom.storage.state import read_state
from latebloom.storage.store import Store
from support.searches import search_locally

LATIN_1_NAME = os.fsdecode(b"caf\xe9.png")
PIECES = [
    *(LATIN_1_NAME, "\ud800", "\0", "\n", "\r", "\t", "\x1b[31m", "\x7f", "\x85", "\xa0", "\u2028", "\u202e", "\ufeff"),
    *(
        "\uffff",
        "😀",
        "名",
        "é",
        "İ",
        "²",
        " ",
        "",
        ".",
        "..",
        "/",
        "\\",
        "'",
        '"',
        "`",
        "=",
        ":",
        "#",
        ",",
        "%s",
        "{0}",
    ),
    *("{{x}}", "$x^$", "[/b]", "</script>", "&", "*", "<<", "null", "1", "a", "B", "trial", "epoch", "x" * 300),
]
SCALARS = [None, True, False, 0, 1, -1, 1.0, -0.0, 0.5, 1e308, 5e-324, math.nan, math.inf, -math.inf, 2**63, -(10**400)]
WORDS = [
    "choice",
    "grid",
    "value",
    "when",
    "step",
    "uniform",
    "logint",
    "min",
    "max",
    "distribution",
    "grid_search",
    "x",
]
SYNTAX = [
    *(
        "%YAML 1.1\n---\n",
        "%YAML 1.3\n---\n",
        "%TAG ! %\n",
        "---\n",
        "...\n",
        "&a ",
        "*a",
        "<<: ",
        "? ",
        "- ",
        "|\n",
        ">9\n",
    ),
    *(
        "!!int ",
        "!!float ",
        "!!bool ",
        "!!set ",
        "!!map ",
        "!!binary ",
        "!%e9 ",
        "!x!y ",
        "[",
        "]",
        "{",
        "}",
        ": ",
        '"\\U9',
        "\\",
    ),
    *("0x_", "0o", "._", "1e999", "1e-320", "-", "~", "2024-13-45", "1:2:3", "9" * 30),
]


def text(rng):
    return "".join(rng.choices(PIECES, k=rng.randint(1, 3)))


def scalar(rng):
    return text(rng) if rng.random() < 0.5 else rng.choice(SCALARS)


def value(rng, depth=2, words=()):
    """`words` are further keys for its mappings."""
    kind = rng.random()
    if not depth or kind < 0.4:
        return scalar(rng)
    inner = [value(rng, depth - 1, words) for _ in range(rng.randint(0, 3))]
    if kind < 0.65:
        return inner
    return {rng.choice(words) if words and rng.random() < 0.8 else scalar(rng): each for each in inner}


def mangled_file(seed):
    """A sound sweep file with a few of its values or characters replaced."""
    rng = random.Random(seed)
    keys = {
        "name": "s",
        "task": "t.py:T",
        "task_args": {},
        "metric": "val/loss",
        "params": {"x": {"choice": [1, 2]}, "y": {"uniform": [0, 1], "step": 0.5, "when": {"x": 1}}, "z": 0},
        "loop": {"epochs": 2, "schedule": [{"kind": "linear"}]},
        "search": {"first": [{"x": 1}], "budget": {"time": "1h"}, "sampler": rng.choice(["grid", "random"])},
        "resources": {"cpus": 1},
    }
    for _ in range(rng.randint(0, 2)):
        node = keys["params"] if rng.random() < 0.5 and isinstance(keys["params"], dict) and keys["params"] else keys
        place = rng.choice(list(node))
        while isinstance(node[place], dict | list) and node[place] and rng.random() < 0.7:
            node = node[place]
            place = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if isinstance(node, dict) and rng.random() < 0.2:
            place = scalar(rng)
        node[place] = value(rng, 3, WORDS)
    source = "".join(f"{as_yaml(key)}: {as_yaml(inner)}\n" for key, inner in keys.items())
    for _ in range(rng.choice([0, 0, 1, 2])):
        at = rng.choice([0, *(place + 1 for place, character in enumerate(source) if character in " \n")])
        source = source[:at] + rng.choice(SYNTAX + PIECES) + source[at + rng.randint(0, 2) :]
    overrides = [f"{rng.choice(['', 'params.', 'params.x.choice.'])}{text(rng)}={rng.choice(SYNTAX)}"]
    return source.encode(errors="surrogatepass"), overrides if rng.random() < 0.2 else []


def read_or_refuse(folder, seed):
    """Returns whether the file was taken."""
    source, overrides = mangled_file(seed)
    (folder / "s.yaml").write_bytes(source)
    try:
        sweep = read_sweep(folder / "s.yaml", overrides)
        json.dumps(one_configuration(sweep).recorded())
    except lb.InputError:
        return False
    return True


def odd_sweep(seed):
    """The keys of a sweep whose names, values and messages are odd, but most of whose trials can train."""
    rng = random.Random(seed)
    metric = text(rng)
    task_args = {"given": value(rng), "metric": metric, "message": text(rng), "how": rng.choice(["raise", "stop"])}
    params = {
        "lr": {"grid": [0.01, 0.1]},
        "x": {"choice": [{"value": value(rng)} for _ in range(3)]},
        scalar(rng): {"choice": [scalar(rng) for _ in range(2)]},
        scalar(rng): {"value": value(rng)},
    }
    return {
        "name": f"s{seed}",
        "task": "support.echo_tasks:Echo",
        "task_args": task_args,
        "metric": rng.choice(["val/loss", f"val/{metric}"]),
        "params": params,
        "loop": {"epochs": 2},
        "search": {"trials": rng.choice([3, 3, 8]), "sampler": rng.choice(["random", "sobol", "tpe"])},
        "tracking": {"model": False},
    }


def go_through_everything(folder, keys, sync=None):
    """From `check` to the report and `sync`, on a strict ASCII terminal. Returns the state, or None if refused."""
    path = folder / "s.yaml"
    path.write_text(as_yaml(keys), encoding="utf-8")
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="ascii")):
        escape_what_cannot_be_printed()
        try:
            sweep = read_sweep(path)
        except lb.InputError:
            return None
        try:
            check.check(str(path))
        except (lb.InputError, SearchError) as error:
            print(error)
        run = search_locally(folder, sweep)
    for as_json in (False, True):
        with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="ascii")) as terminal:
            results.status(sweep.name, str(folder), as_json=as_json)
            terminal.seek(0)
            printed = terminal.read()
    state = read_state(Store(folder), sweep.name)
    assert len(json.loads(printed)["trials"]) == len(state.trials) == len(run.state.trials) > 0
    assert pq.read_table(folder / sweep.name / "trials.parquet").num_rows == len(state.trials)
    page = render(state)
    assert all(name in page for name in state.trials)
    if sync:
        sync.update(state, live=False)
        assert len(sync.client.search_runs([sync.experiment_id])) == len(state.trials) + 1
    return state
