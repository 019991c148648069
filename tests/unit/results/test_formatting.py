"""Text on its way to a terminal."""

from latebloom.results.formatting import make_console


def test_a_control_character_is_shown_and_not_obeyed(capsys):
    make_console().print("a\x1b[2Jb\x00c\x9b")
    assert capsys.readouterr().out == "a\\x1b[2Jb\\x00c\\x9b\n"
