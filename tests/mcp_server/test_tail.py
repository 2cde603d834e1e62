import pytest

from keep_gpu.errors import KeepGPUError
from keep_gpu.mcp.read_tools import MOST_BYTES, tail


@pytest.mark.parametrize(
    ("content", "lines", "truncated"),
    [
        (b"", [], False),
        (b"a\nb\n", ["a", "b"], False),
        (b"a\nb\nunfinished", ["b", "unfinished"], True),
        (b"a\r\n1%\r2%\r", ["a", "2%"], False),
    ],
)
def test_the_last_lines(tmp_path, content, lines, truncated):
    (tmp_path / "log").write_bytes(content)
    found = tail(tmp_path / "log", 2)
    assert (found.lines, found.truncated) == (lines, truncated)


def test_only_the_end_of_a_huge_line_is_read(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        file.seek(2**36)  # a hole, which takes no disk
        file.write(b"end\n")
    found = tail(tmp_path / "log", 2)
    assert (found.lines, found.truncated) == (["\0" * (MOST_BYTES - 4) + "end"], True)


def test_a_missing_log_is_named(tmp_path):
    with pytest.raises(KeepGPUError, match=r"cannot read .*gone: No such file"):
        tail(tmp_path / "gone", 2)
