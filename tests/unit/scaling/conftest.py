import sys

import pytest

from latebloom.cli.main import main


@pytest.fixture
def scale(tmp_path, monkeypatch, capsys):
    """Runs `latebloom scale ...` in the test's folder, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["latebloom", "scale", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run
