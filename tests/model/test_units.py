from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamster import ConfigError
from teamster.model.units import format_memory, format_time, parse_memory, parse_time

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("text", ["16G", "16GB", "16GiB", "16 gb", " 16\u00a0Gb ", "16384M", "16.0g", "0.015625TB"])
def test_every_suffix_is_binary_however_it_is_typed(text):
    assert parse_memory(text) == 16 * 2**30


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        ("1 hour 30 min", 5400),
        ("1.5H", 5400),
        ("3d", 259200),
        ("12:00:00", 43200),
        ("72:00:00", 259200),
        ("1-12:00:00", 129600),
        ("250ms", 0.25),
        (timedelta(minutes=2), 120),
    ],
)
def test_times(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize(
    ("parse", "value", "message"),
    [
        (parse_memory, 16, 'no unit; write "16MB" or "16GB"'),
        (parse_memory, "16", "no unit"),
        (parse_memory, "1,5GB", "not a size"),
        (parse_memory, "-1GB", "not a size"),
        (parse_memory, "0GB", "is zero"),
        (parse_memory, "9" * 10**6 + "GB", "longer than"),
        (parse_time, 90, 'no unit; write "90s"'),
        (parse_time, "01:30", 'ambiguous; write "1h30m" or "1m30s"'),
        (parse_time, "1-12", "not a time"),
        (parse_time, "1h30", "not a time"),
        (parse_time, "1:99:00", "not a time"),
        (parse_time, "3 fortnights", "not a time"),
        (parse_time, timedelta(seconds=-1), "not a time"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_ambiguous_or_wrong_is_refused_with_the_remedy(parse, value, message):
    with pytest.raises(ConfigError, match=message):
        parse(value)


@given(st.integers(1, 2**50), st.floats(0.01, 1e8))
def test_what_is_printed_can_be_pasted_back(size, seconds):
    assert parse_memory(format_memory(size)) == pytest.approx(size, rel=0.05)
    assert parse_time(format_time(seconds)) == pytest.approx(seconds, rel=0.06)
