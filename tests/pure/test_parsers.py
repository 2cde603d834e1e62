import contextlib

import pytest

from keep_gpu import SettingsError
from keep_gpu.options import HoldSettings, parse_gpus
from keep_gpu.system.text import printable
from keep_gpu.units import format_duration, parse_bytes, parse_duration, parse_size, parse_time
from tests.support import GIB, MIB

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies
seeded = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=200)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[(text, 20 * GIB) for text in ["20GiB", "20G", "20Gi", "20g", "20 gib", " 20\xa0GIB "]],
        *[(text, 20 * 10**9) for text in ["20 GB", "20Gb", "20gb"]],
        ("1.5gb", 1_500_000_000),
        ("1.001kB", 1001),  # as floats, the product is a little less
        (".5GiB", 512 * MIB),
        ("1073741824", GIB),
        ("20B", 20),
        (20, 20),
        ("50%", 40 * GIB),
        ("ALL", 60 * GIB - 512 * MIB),
    ],
)
def test_sizes(text, expected):
    assert parse_size(text).on(total_bytes=80 * GIB, free_bytes=60 * GIB) == expected


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("vram_to_keep", "20", "ambiguous without a unit: write 20GiB"),
        ("vram_to_keep", "20000", "ambiguous without a unit"),
        ("vram_to_keep", "1,5GiB", "comma may mark decimals or thousands"),
        *[("vram_to_keep", zero, "above zero") for zero in (0, "0", "0GiB", -1)],
        *[("vram_to_keep", bad, "not a size") for bad in ("", "-1GiB", "lots", 1.5, True, "1e9")],
        ("vram_to_keep", "101%", "up to 100%"),
        ("duration", "90", "ambiguous without a unit"),
        ("duration", "1:30", "1:30:00 for hours, or 00:01:30 for minutes"),
        *[("duration", bad, "not a duration") for bad in ("2x", "1h30", "0s", float("nan"), "")],
        ("interval", float("inf"), "not a duration"),
        ("gpu_ids", "0,0", "named twice"),
        ("gpu_ids", "3-1", "not a range"),
        ("gpu_ids", "-1", "not a GPU number"),
        ("gpu_ids", [], "no GPU is named"),
        ("relu_iterations", 0, "at least 1"),
        ("max_allocation_retries", -1, "at least 0"),
        ("target_utilization", 0.3, "for 30%, write 30"),
        ("target_utilization", -1, "from 0 to 100"),
        ("busy_threshold", "nan", "from 0 to 100, or -1"),
        ("engine", "drivr", "did you mean 'driver'"),
        ("name", "../x", "not a name"),
        ("name", "x" * 49, "not a name"),
        ("note", "x" * 501, "more than the 500"),
    ],
)
def test_a_bad_value_is_named_with_its_cause(setting, value, cause):
    with pytest.raises(SettingsError) as caught:
        HoldSettings.parse({setting: value})
    assert str(caught.value).startswith(f"{setting}: ")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("2h", 7200),
        ("90m", 5400),
        ("1h30m", 5400),
        ("1d", 86400),
        ("01:30:00", 5400),
        ("1.5 Hours", 5400),
        ("1-02:00:00", 93600),
        ("1h 30min", 5400),
        (2.5, 2.5),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "selectors"),
    [
        ("0,1", (0, 1)),
        ("0, 1", (0, 1)),
        ("0-2,5", (0, 1, 2, 5)),
        ("1 - 2,", (1, 2)),
        (3, (3,)),
        ("All", None),
        ([1, "GPU-a1"], (1, "GPU-a1")),
        ("cuda:1", (1,)),
        (range(2), (0, 1)),
    ],
)
def test_gpu_lists(text, selectors):
    assert parse_gpus(text) == selectors


@seeded
@given(
    st.integers(1, 4000), st.sampled_from("kmgt"), st.sampled_from(["", "i", "ib", "b"]), st.data()
)
def test_a_size_means_the_same_in_any_case_and_spacing(number, prefix, suffix, data):
    unit = "".join(data.draw(st.sampled_from([c, c.upper()])) for c in prefix + suffix)
    text = f"{number}{data.draw(st.sampled_from(['', ' ']))}{unit}"
    assert parse_bytes(text) == number * (1000 if suffix == "b" else 1024) ** (
        "kmgt".index(prefix) + 1
    )


@seeded
@given(st.integers(0, 99), st.integers(0, 59), st.integers(1, 59))
def test_every_spelling_of_a_duration_agrees(hours, minutes, seconds):
    total = hours * 3600 + minutes * 60 + seconds
    assert parse_duration(f"{hours}h{minutes}m{seconds}s") == total
    assert parse_duration(f"{hours:02}:{minutes:02}:{seconds:02}") == total
    assert 0.95 * total < parse_duration(format_duration(total)) <= total


@seeded
@given(st.lists(st.integers(0, 63), min_size=1, unique=True), st.sampled_from([",", ", ", " "]))
def test_a_gpu_list_keeps_its_order(numbers, separator):
    assert parse_gpus(separator.join(map(str, numbers))) == tuple(numbers)


@seeded
@given(st.text() | st.text("0123456789.,:-% gibhmsGall٣²"))
def test_any_text_parses_to_something_positive_or_is_refused(text):
    with contextlib.suppress(SettingsError):
        assert parse_size(text).on(GIB, GIB) > 0
    with contextlib.suppress(SettingsError):
        assert parse_duration(text) > 0
    with contextlib.suppress(SettingsError):
        assert parse_gpus(text) != ()


def test_a_records_time_has_one_form():
    assert parse_time("2026-03-01T00:00:01Z") == 1772323201
    for text in ["2026-03-01", "2026-03-01T00:00:01", "2026-03-01\x1b00:00:01Z"]:
        with pytest.raises(ValueError, match="not a time in UTC"):
            parse_time(text)


def test_text_is_shown_without_its_controls():
    assert printable("a\x1b[2J\n\u202e\x9b[b]é日本") == r"a\x1b[2J\n\u202e\x9b[b]é日本"
