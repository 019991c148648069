"""An imported sweep gives the script the arguments that W&B's own agent would."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from latebloom.config.sweep_file import read_sweep
from latebloom.integrations.wandb.conversion import convert
from support.wandb_files import imported, script_line

VALUES = {
    "a.b": 1e-05,
    "empty": "",
    "list": [1, "two words", None],
    "net": {"act": "it's", "inner": {"depth": 2}},
    "nothing": None,
    "off": False,
    "on": True,
    "text": "{seed} {key} ${args} é, [x]",
    "zero": 0,
}
PARAMETERS = {name: {"values": [value]} for name, value in VALUES.items()}
PARAMETERS["net"] = {"parameters": {"act": {"value": "it's"}, "inner": {"parameters": {"depth": {"values": [2]}}}}}
FORMS = ["", "_no_equals", "_no_hyphens", "_no_boolean_flags", "_append_hydra", "_override_hydra", "_json"]


@pytest.fixture
def agent_line(tmp_path, monkeypatch):
    """What the real agent would start, short of starting it."""
    for name in ("WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_SWEEP_ID"):  # The agent sets these.
        monkeypatch.setenv(name, "x")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    wandb_agent = pytest.importorskip("wandb.wandb_agent")
    monkeypatch.setattr(wandb_agent, "AgentProcess", SimpleNamespace)

    def line(command, values):
        agent = SimpleNamespace(
            _sweep_command=list(command), _in_jupyter=False, _function=None, _forward_signals=False, _run_processes={}
        )
        arguments = {name: {"value": value} for name, value in values.items()}
        wandb_agent.Agent._command_run(agent, {"run_id": "r", "program": "train.py", "args": arguments})
        return agent._run_processes["r"].command

    return line


@pytest.mark.parametrize(
    "command",
    [
        *(["${interpreter}", "${program}", f"${{args{form}}}", "--last"] for form in FORMS),
        ["${env}", "A=1", "python3", "${program}", "${args}", "${args_json}", "${args}"],
        ["tool", "${envvar:DATA}", "--in=${envvar:DATA}/{seed}/${envvar:DATA}"],
        ["tool", "{seed}", "{{json}}", "{params.x}", "{env:DATA}", '{"a": {"b": 1}}', "", "a b", "007", "no", "\n#"],
        ["tool", 7, 1.10, True, None, "1e-4", "${unknown}", "${envvar:lower}", "--c=${args_json}"],
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_line_is_the_agents(tmp_path, monkeypatch, agent_line, command):
    monkeypatch.setenv("DATA", "/data {seed}")
    sweep, _ = imported(tmp_path, command=command, parameters=PARAMETERS)
    assert script_line(sweep) == agent_line(command, VALUES)


def test_the_default_command_is_the_agents_without_env(tmp_path, agent_line):
    sweep, _ = imported(tmp_path, parameters=PARAMETERS)
    assert ["/usr/bin/env", *script_line(sweep)] == agent_line([], VALUES)


def test_a_hydra_group_beside_its_own_keys_keeps_its_flag(tmp_path, agent_line):
    values = {"model": "vit", "model.depth": 3, "model.depth.scale": 0.5}
    command = ["python", "${program}", "${args_no_hyphens}"]
    sweep, notes = imported(tmp_path, command=command, parameters={k: {"values": [v]} for k, v in values.items()})
    assert script_line(sweep) == agent_line(command, values)
    assert "parameters.model: is named model_" in notes


def test_the_json_file_is_the_trials(tmp_path):
    sweep, _ = imported(tmp_path, command=["${env}", "python", "${program}", "${args_json_file}"])
    assert script_line(sweep) == ["python", "train.py", "values.json"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"command": ["a", "${args}", "${args_no_hyphens}"]}, "command.2: ${args_no_hyphens} is left out"),
        ({"command": ["a", "${arg}"]}, "command.1: ${arg} is left out"),
        ({"command": ["a", "${envvar:DATA}"]}, "DATA must be set"),
        ({"command": ["a", "--c=${args_json}"]}, "as it is written"),
        ({"command": "python train.py"}, "command: is left out"),
        ({"program": None}, "program: is missing"),
        ({"program": "src\\run.py"}, "src/run.py was not found"),
    ],
)
def test_what_differs_in_a_command_is_said(tmp_path, keys, said):
    assert said in imported(tmp_path, **keys)[1]


@pytest.mark.parametrize("runs", ["program: src/train.py", "command: [python, src/train.py]"])
@pytest.mark.parametrize("destination", [".", "sweeps", "other/deep"])
def test_the_script_is_found_from_wherever_the_sweep_is_written(tmp_path, runs, destination):
    for folder in (".git", "src", "sweeps", "other/deep"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "src/train.py").touch()
    (tmp_path / "sweeps/w.yaml").write_text(f"{runs}\nmethod: grid\nparameters: {{x: {{value: 1}}}}")
    conversion = convert(tmp_path / "sweeps/w.yaml", tmp_path / destination)
    (tmp_path / destination / "s.yaml").write_text(conversion.text)
    script = script_line(read_sweep(tmp_path / destination / "s.yaml"))[1]
    assert Path(tmp_path, destination, script).samefile(tmp_path / "src/train.py")
    assert ("Other relative paths" in str(conversion.notes)) == (destination != ".")
