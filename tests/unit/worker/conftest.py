import pytest

from support.file_searches import working_in


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory whose modules can be imported, and are forgotten afterwards."""
    with working_in(tmp_path, monkeypatch):
        yield tmp_path
