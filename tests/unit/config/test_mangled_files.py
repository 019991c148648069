"""Whatever a sweep file holds, it is read or refused in a sentence."""

import pytest

from support.odd_text import read_or_refuse


@pytest.mark.slow
def test_a_mangled_file_is_read_or_refused(tmp_path):
    taken = sum(read_or_refuse(tmp_path, seed) for seed in range(250))
    assert 25 < taken < 225
