from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamster.store.frames import append_frame, read_frames

pytestmark = pytest.mark.quick


def append(*bodies):
    with open("log", "ab") as file:
        for body in bodies:
            append_frame(file, body)


def bodies():
    with open("log", "rb") as file:
        return [body for body, _ in read_frames(file)]


@given(st.lists(st.binary(max_size=50), min_size=1, max_size=5), st.integers(1, 24))
def test_a_torn_frame_costs_only_itself_and_later_ones_are_found(written, lost):
    Path("log").write_bytes(b"")
    append(*written)
    Path("log").write_bytes(Path("log").read_bytes()[:-lost])
    assert bodies() == written[:-1]
    append(b"later")
    assert bodies() == [*written[:-1], b"later"]


def test_any_flipped_byte_costs_one_frame():
    append(b"one", b"two", b"six")
    whole = Path("log").read_bytes()
    for place in range(len(whole)):
        Path("log").write_bytes(whole[:place] + bytes([whole[place] ^ 0x80]) + whole[place + 1 :])
        expected = [b"one", b"two", b"six"]
        del expected[place * 3 // len(whole)]
        assert bodies() == expected


def test_a_frame_quoted_in_a_value_is_not_taken_for_one():
    append(b"real")
    Path("log").write_bytes(Path("log").read_bytes() * 2)
    assert bodies() == [b"real"]


def test_a_frame_is_found_after_a_value_of_any_length():
    for length in range(2**16 - 10, 2**16 + 10):
        Path("log").write_bytes(bytes(length))
        append(b"after")
        assert bodies() == [b"after"]
