"""The manual's examples run as written and print what it promises, and all that it names exists."""

import re
import shlex
import sys
from importlib.resources import files
from typing import get_args

import pytest
import typer
import yaml
from pydantic import BaseModel

import latebloom as lb
from latebloom.cli.main import app
from latebloom.config.loop_settings import LoopSettings
from latebloom.config.sweep_file import read_sweep, shipped_sweeps
from support import manual
from support.commands import run
from support.manual import PAGES, PROJECT, README, START, blocks, inline_code, prose

# A page that starts its own Tuner gets the precautions that it recommends.
OWN_RAY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "MLFLOW_DISABLE_TELEMETRY": "true"}
STARTER_SWEEP = files("latebloom.cli") / "starter_task.yaml"
# Shell examples that show output and are not run here, by how they begin.
NOT_RUN = {
    "latebloom add ": "It needs a search that is still running.",
    "latebloom scale fit overtraining.csv": "Its table is not shipped.",
}
CLI = typer.main.get_command(app)


def pages(having=lambda page: True):
    return pytest.mark.parametrize("page", list(filter(having, PAGES)), ids=lambda page: page.stem)


def shell_examples_with_output():
    """Those of the start page are run by `starter`, and the README's first by test_installed.py."""
    examples = [block for page in PAGES if page != START for block in blocks(page) if block.is_shell and block.output]
    return [block for block in examples if block != manual.first_example()]


@pytest.fixture(scope="module")
def starter(tmp_path_factory):
    """A folder after the start page's commands, each of which has printed what the page promises."""
    folder = tmp_path_factory.mktemp("starter")
    for block in blocks(START, "sh"):
        manual.run_shell_example(block, folder)
    (folder / "benchmarks").symlink_to(PROJECT / "benchmarks")  # for examples that are run in a clone
    return folder


@pytest.mark.slow
def test_the_start_page_leaves_a_finished_search(starter):
    assert len(lb.load("starter", dir=starter / "runs").finalists) == 2
    assert (starter / "runs/starter/report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "block",
    [block for block in shell_examples_with_output() if not block.text.startswith(tuple(NOT_RUN))],
    ids=lambda block: f"{block.page.stem}-{block.commands[0][1]}",
)
def test_shell_examples_print_what_they_promise(block, starter):
    assert block.promised
    manual.run_shell_example(block, starter)


@pytest.mark.slow
@pages(having=lambda page: blocks(page, "python"))
def test_python_examples_print_what_they_promise(page, starter, private_home):
    examples = blocks(page, "python")
    (starter / "example.py").write_text("\n".join(block.text for block in examples))
    environment = {**OWN_RAY, "HOME": str(private_home), "PYTHONUNBUFFERED": "1"}
    status, output = run("example.py", cwd=starter, program=[sys.executable], env=environment)
    assert status == 0
    manual.assert_promises_kept(examples, output)


def test_no_promise_goes_unchecked_without_a_reason():
    strays = [block for page in PAGES for block in blocks(page) if block.language in ("text", "console")]
    assert strays == [], "Output goes in a `text` block straight after its example."
    assert {block.language for page in PAGES for block in blocks(page) if block.output} <= {"sh", "bash", "python"}
    for start in NOT_RUN:
        assert any(block.text.startswith(start) for block in shell_examples_with_output()), start


@pytest.mark.parametrize(
    ("promised", "output", "is_kept"),
    [
        (["t0007 wins with 0.1234 at epoch 4"], "t0012 wins with 1.5e-05 at epoch 4", True),
        (["t0007 wins with 0.1234 at epoch 4"], "t0012 wins with 0.1234 at epoch 5", False),
        (["loss 0.123"], "loss nan", False),
        (["0.25"], "0.26", False),
        (["0.9..."], "0.987", True),
        (["0.999..."], "0.123", False),
        (["at 127.0.0.1:..."], "at 127.0.0.1:5000", True),
        (["a  b", "[c]"], "a b\nbetween\n  [c]", True),
        (["a", "b"], "b\na", False),
        (["a", "a"], "a", False),
        (["wins"], "nobody wins", False),
    ],
)
def test_only_the_stated_parts_of_a_promise_may_vary(promised, output, is_kept):
    assert (manual.first_broken_promise(promised, output) is None) == is_kept


@pages(having=lambda page: blocks(page, "yaml"))
def test_yaml_blocks_are_valid_sweeps(page, tmp_path):
    for block in blocks(page, "yaml"):
        keys = yaml.safe_load(block.text)
        missing = [] if keys.keys() & {"task", "command"} else ["task=task.py:MyTask"]
        if "epochs" not in keys.get("loop", {}):
            missing.append("loop.epochs=8")
        (tmp_path / "sweep.yaml").write_text(block.text)
        assert read_sweep(tmp_path / "sweep.yaml", missing).warnings == {}


def test_the_start_page_quotes_the_starter_sweep():
    (quoted,) = blocks(START, "yaml")
    written = [line.partition("#")[0].rstrip() for line in STARTER_SWEEP.read_text().splitlines()]
    assert [line for line in quoted.text.splitlines() if line not in written] == []


def command_lines(page):
    """The words after each `latebloom` that is called, also by `ray job submit --` or `ray exec '...'`."""
    lines = inline_code(page)
    for block in blocks(page):
        if block.is_shell or not block.language:
            lines += block.text.replace("\\\n", " ").splitlines()
    calls = (re.search(r"(?:^|-- +|= )latebloom (.*)|'latebloom (.*)'", line) for line in lines)
    return [shlex.split(call[1] or call[2], comments=True) for call in calls if call]


def options_of(command):
    return {name: option for option in command.params for name in option.opts if name.startswith("-")}


def parse(words):
    """The command and its arguments. Brackets, as a synopsis puts round an option, are ignored."""
    command, arguments = CLI, []
    remaining = iter(words)
    for word in remaining:
        if word.lstrip("[").startswith("-"):
            name = word.strip("[]").partition("=")[0]
            assert name in ("--help", *options_of(command)), f"latebloom {shlex.join(words)}: there is no {name}"
            if name != "--help" and "=" not in word and not options_of(command)[name].is_flag:
                next(remaining, None)
        elif hasattr(command, "commands"):
            assert word in command.commands, f"latebloom {shlex.join(words)}: there is no command {word}"
            command = command.commands[word]
        else:
            arguments.append(word)
    return command, arguments


@pages(having=command_lines)
def test_commands_and_their_options_exist_and_overrides_are_valid(page):
    sweeps = {"sweep.yaml": str(STARTER_SWEEP), **{name: name for name in shipped_sweeps()}}
    for words in command_lines(page):
        command, arguments = parse(words)
        takes_a_sweep = any(parameter.name == "sweep" for parameter in command.params)
        if takes_a_sweep and arguments and arguments[0] in sweeps:
            read_sweep(sweeps[arguments[0]], arguments[1:])


def all_options(command):
    return set(options_of(command)).union(*map(all_options, getattr(command, "commands", {}).values()))


def tabled_options(page):
    tables = re.findall(r"^\| Option.*\n((?:\|.*\n)+)", prose(page), re.MULTILINE)
    first_cells = [row.split(" | ")[0] for table in tables for row in table.splitlines()]
    return {name for cell in first_cells for name in re.findall(r"`(--[\w-]+)", cell)}


@pages(having=tabled_options)
def test_tables_of_options_name_real_ones(page):
    assert tabled_options(page) - all_options(CLI) == set()


def is_setting(key):
    """Below a key that takes any names, such as `loop.mup`, anything goes."""
    model = lb.Sweep
    for part in key.split("."):
        if part not in model.model_fields:
            return False
        annotation = LoopSettings if part == "loop" else model.model_fields[part].annotation
        kinds = [kind for kind in (annotation, *get_args(annotation)) if isinstance(kind, type)]
        model = next((kind for kind in kinds if issubclass(kind, BaseModel)), None)
        if model is None:
            break
    return True


@pages()
def test_settings_and_python_names_exist(page):
    code = "\n".join(inline_code(page))
    keys = re.findall(r"^(?:search|resources|keep|tracking|loop|ladder)(?:\.[a-z_]+)+", code, re.MULTILINE)
    assert [key for key in keys if not is_setting(key) and not key.endswith((".py", ".json"))] == []
    assert set(re.findall(r"\blb\.(\w+)", code)) - set(lb.__all__) == set()


@pages()
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, fragment = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (fragment and fragment not in manual.anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = prose(README).partition("## Manual")[2]
    assert [page.name for page in PAGES if page != README and f"(docs/{page.name})" not in listed] == []
