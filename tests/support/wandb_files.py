"""Converts W&B sweeps that a test writes."""

import yaml

from latebloom.config.sweep_file import read_sweep
from latebloom.integrations.wandb.conversion import convert

USUAL = {"program": "train.py", "method": "random", "run_cap": 9, "metric": {"name": "loss"}}
FACTS = {"seed": 0, "epochs": 1, "name": "t", "folder": "f", "json_file": "values.json"}


def imported(folder, text="", **keys):
    """The sweep and its notes. `text` is YAML, which follows the keys; a key that is None is left out."""
    if "parameters:" not in text:
        keys.setdefault("parameters", {"x": {"min": 0.0, "max": 1.0}})
    given = {key: value for key, value in (USUAL | keys).items() if value is not None}
    (folder / "train.py").touch()
    (folder / "wandb.yaml").write_text(yaml.safe_dump(given) + text, encoding="utf-8")
    conversion = convert(folder / "wandb.yaml", folder)
    (folder / "out.yaml").write_text(conversion.text, encoding="utf-8")
    return read_sweep(folder / "out.yaml"), "\n".join(conversion.notes)


def middle_params(sweep):
    return sweep.configuration(sweep.space.middle())["params"]


def script_values(sweep):
    return sweep.script.values(middle_params(sweep))


def script_line(sweep):
    return sweep.script.line(middle_params(sweep), FACTS)
