"""Reads the manual's examples, and checks the output that it promises. docs/development.md has the conventions."""

import re
import shlex
import signal
from dataclasses import dataclass
from pathlib import Path

from support.commands import LATEBLOOM, Command, wait_for

PROJECT = Path(__file__).parents[2]
README = PROJECT / "README.md"
START = PROJECT / "docs/start.md"
PAGES = [README, *sorted(PROJECT.glob("docs/*.md"))]

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\s*^```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_MAY_VARY = {
    r"\.\.\.": r".*",
    r"\bt\d{4}\b": r"t\d{4}",
    r"-?\d+\.\d{3,}(?:e[-+]?\d+)?(?![\d.]*\.\.\.)": _NUMBER,
    r" +": r" +",
}


@dataclass(frozen=True)
class Block:
    page: Path
    language: str
    text: str
    output: str  # the `text` block that follows it, if one does

    @property
    def is_shell(self):
        return self.language in ("sh", "bash")

    @property
    def commands(self):
        """The words of each line of a shell example."""
        lines = self.text.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]

    @property
    def promised(self):
        comments = re.findall(r"^ *print\(.*\)  # (.*)$", self.text, re.MULTILINE) if self.language == "python" else []
        lines = (line.strip() for line in (*comments, *self.output.splitlines()))
        return [line for line in lines if line not in ("", "...")]


def blocks(page, language=None):
    found = [Block(page, *parts) for parts in _FENCE.findall(page.read_text())]
    return [block for block in found if language in (None, block.language)]


def prose(page):
    return _FENCE.sub("", page.read_text())


def inline_code(page):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose(page))]


def anchors(page):
    """The fragment of each heading, as GitHub makes it."""
    found = []
    for heading in re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", re.sub(r"\]\(.*?\)", "", heading).lower()).replace(" ", "-")
        numbered = (f"{slug}-{count}" if count else slug for count in range(len(found) + 1))
        found.append(next(name for name in numbered if name not in found))
    return found


def first_example():
    return next(block for block in blocks(README, "sh") if ["latebloom", "init"] in block.commands)


def _pattern(promise):
    parts = re.split(f"({'|'.join(_MAY_VARY)})", promise)
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = map(_stand_in, parts[1::2])
    return re.compile("".join(parts))


def _stand_in(varying):
    return next(stand_in for written, stand_in in _MAY_VARY.items() if re.fullmatch(written, varying))


def first_broken_promise(promised, output):
    """Each promise is a whole line of the output. They keep their order, and other lines may come between."""
    lines = (line.strip() for line in output.splitlines())
    for promise in promised:
        if not any(map(_pattern(promise).fullmatch, lines)):
            return promise
    return None


def assert_promises_kept(examples, output):
    broken = first_broken_promise([line for block in examples for line in block.promised], output)
    assert broken is None, f"{examples[0].page.name} promises the line\n  {broken}\nbut the output was\n{output}"


def run_shell_example(block, folder, latebloom=LATEBLOOM):
    """Runs its lines in turn, checks what it promises, and returns all that it printed."""
    output = ""
    for program, *arguments in block.commands:
        assert program == "latebloom", f"{block.page.name}: an example that is run has only latebloom commands"
        with Command(*arguments, cwd=folder, program=[latebloom]) as command:
            if arguments[0] == "ui":
                _interrupt_once_serving(command)
            else:
                assert command.finish() == 0, command.output
            output += command.output
    assert_promises_kept([block], output)
    return output


def _interrupt_once_serving(command):
    wait_for(lambda: "Ctrl-C" in command.output or command.process.poll() is not None)
    assert command.process.poll() is None, command.output
    command.process.send_signal(signal.SIGINT)
    assert command.finish() in (0, 128 + signal.SIGINT), command.output
