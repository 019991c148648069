"""Free text can be written anywhere once it is in an event, whatever file names it quotes."""

import io
import json
import os
from contextlib import redirect_stdout

import pytest

from latebloom.results.formatting import make_console, make_table
from latebloom.storage import events

NAME = os.fsdecode(b"caf\xe9.png")
ESCAPED = r"caf\udce9.png"


@pytest.mark.parametrize(
    "stored",
    [
        {"kind": "ended", "reason": NAME, "detail": NAME, "traceback": NAME, "passes": [["train", 1, 1, 1, NAME]]},
        {"kind": "paused", "detail": NAME},
        {"kind": "lost", "detail": NAME},
        {"kind": "packaged", "checkpoint": "epoch_1", "problem": NAME},
        {"kind": "logged", "params": {NAME: NAME}, "tags": {NAME: NAME}},
        {"kind": "warned", "topic": NAME, "text": NAME},
        {"kind": "learnt", "findings": NAME},
        {"kind": "closed", "status": "failed", "detail": NAME, "findings": NAME, "paused": {"t": NAME}},
    ],
    ids=lambda stored: stored["kind"],
)
def test_a_stored_event_that_names_a_latin_1_file_is_read_with_an_escape(stored):
    again = json.loads(events.encode_event(events.decode_event({"trial": "t", **stored})))
    written = json.dumps(again, ensure_ascii=False).encode()
    assert written.count(rb"caf\\udce9.png") == str(stored).count("caf")


@pytest.mark.parametrize(("encoding", "accent"), [("utf-8", "é"), ("ascii", r"\xe9")])
def test_the_terminal_shows_what_it_can_and_escapes_the_rest(encoding, accent):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding=encoding)) as terminal:
        console = make_console()
        console.print(f"{NAME} é")
        console.print(make_table([NAME], [[NAME], ["é"]]))
        terminal.seek(0)
        assert terminal.read().split() == [ESCAPED, accent, ESCAPED, ESCAPED, accent]
