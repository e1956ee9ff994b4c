from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from gradward import ConfigError
from gradward._data.exclusions import (
    RowOrder,
    parse_exclusions,
    read_exclusions,
    sample_line,
    write_exclusions,
)

GOLDEN = Path(__file__).parent / "golden" / "exclusions-v1.txt"
SAMPLES = [17, 0, "cat/a b.jpg", "3/00017.png", "17", "#1.jpg", "café/é.png", "caf\udce9.jpg", "a\nb", "a\\b"]


ORDER = RowOrder(20, {3: "0123456789ab"}, [[1, 2], [4, 5]], {3: 0.5}, "ab" * 32)


def test_version_2_is_written_and_both_are_read(tmp_path):
    latest = GOLDEN.with_name("exclusions-v2.txt")
    write_exclusions(tmp_path / "list", map(sample_line, SAMPLES), "data/train", SAMPLES[1:], ORDER)
    assert (tmp_path / "list").read_bytes() == latest.read_bytes()
    assert (read_exclusions(latest), read_exclusions(latest).order) == (SAMPLES, ORDER)
    assert parse_exclusions(latest).listed == SAMPLES[1:]
    assert read_exclusions(GOLDEN) == SAMPLES


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 10**12) | st.text('a1 #"\\./,[-\r\u2028²', min_size=1), unique=True))
def test_any_name_comes_back(tmp_path_factory, samples):
    write_exclusions(
        path := tmp_path_factory.getbasetemp() / "list", map(sample_line, samples), "a\nsource", [], None
    )
    assert read_exclusions(path) == samples


def test_a_list_edited_on_windows_is_read(tmp_path):
    (path := tmp_path / "list").write_bytes(b"\xef\xbb\xbf 3 \r\n\r\n# 4\r\n5  # blurred\r\ncat\\a.jpg")
    assert read_exclusions(path) == [3, 5, "cat/a.jpg"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"# gradward exclusions, version 4\n1", "version 4"),
        (b'1\n# Order: {"count":5', "line 2.*damaged"),
        (b"1\n2, 3", "line 2"),
        (b"-1", "line 1"),
        (b'"open', "line 1"),
        (b'{"findings": []}', "line 1"),
        ("1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_list_that_is_unclear_is_refused(tmp_path, text, message):
    (path := tmp_path / "list").write_bytes(text)
    with pytest.raises(ConfigError, match=message):
        read_exclusions(path)


def test_an_empty_file_is_warned_of(tmp_path, caplog):
    (path := tmp_path / "list").touch()
    assert read_exclusions(path) == []
    assert "is empty" in caplog.text
