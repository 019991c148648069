"""Searches over functions and scripts that a test writes into its folder."""

import textwrap

import latebloom as lb
from support.file_searches import search_with_sources


def own_sweep(code, params=None, epochs=None, search=None, loop=None, **keys):
    """`code` is a function or its name, or the list of a command."""
    loop = {**({"epochs": epochs} if epochs else {}), **(loop or {})}
    search = {"scheduler": "none", **({} if params else {"trials": 1}), **(search or {})}
    keys["command" if isinstance(code, list) else "task"] = code
    return lb.Sweep(name=keys.pop("name", "s"), params=params or {}, loop=loop, search=search, **keys)


def search_function(folder, text, params=None, epochs=None, **keys):
    """`text` defines `train`."""
    (folder / "loop.py").write_text(textwrap.dedent(text))
    return search_with_sources(folder, own_sweep("loop.py:train", params, epochs, **keys))


def search_script(folder, text, params=None, epochs=None, arguments=(), **keys):
    (folder / "script.py").write_text(textwrap.dedent(text))
    return search_with_sources(folder, own_sweep(["python", "script.py", *arguments], params, epochs, **keys))


def values(trial, metric="val/loss"):
    return [row.get(metric) for row in trial.history]


def log_of(folder, trial="t0001"):
    return (folder / "runs/s/trials" / trial / "log.txt").read_text()


def only_trial(folder):
    """Of a search that had no usable result."""
    (trial,) = lb.load("s", folder / "runs").trials
    return trial


def was_resumed(result):
    """Whether some trial was closed at a pause, and opened again."""
    return any("training up to" in log.partition("paused")[2] for log in _logs(result))


def _logs(result):
    return [(result._state.trial_folder(trial.name).path / "log.txt").read_text() for trial in result.trials]
