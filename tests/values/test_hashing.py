import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import pickle
import random
import re
import threading
import tracemalloc
import types
import uuid
import zoneinfo
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import teamster as tm
from teamster.values.hashing import Hasher, hash_value

from support import python, write
from support.fingerprints import loaded


@dataclasses.dataclass
class Point:
    x: object
    y: object = 0


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    x: object


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Tags(set):
    pass


Colour = enum.Enum("Colour", "RED GREEN")
Pair = collections.namedtuple("Pair", "a b")


def adder(k):
    return lambda x: x + k


def python_values():
    noon = datetime.datetime(2020, 1, 1, 12)
    return [
        *(None, 0, 1, -1, 2**64, -(2**64), 10**5000, 0.0, -0.0, 1.0, float("nan"), True, False, 1j),
        *("", "1", "a", "\udc80", "é", b"", b"a", bytearray(b"a"), ..., range(3), slice(3)),
        *((), [], {}, set(), frozenset(), (1,), [1], {1}, frozenset({1}), [[1]], [(1,)], [1, [2]], [[1], 2]),
        *(("a", "b"), ("ab",), ("ab", ""), (1, 2), (2, 1), (1.0, 2), (True, 2), (2**64, 2), list(range(100))),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 1}, {"a", "b", "c", "d"}, {frozenset("abc"): {"x", "y"}}),
        *(collections.OrderedDict(a=1), collections.defaultdict(int, a=1), collections.defaultdict(list, a=1)),
        *(collections.Counter("a"), collections.deque([1]), collections.deque([1], 5), {"a": 1}),
        *(Path("a"), Path("b"), Path("/a"), tm.File("a"), tm.File("b"), re.compile("a"), re.compile("a", re.I)),
        *(noon, noon.date(), noon.replace(tzinfo=datetime.UTC), noon.replace(fold=1), datetime.timedelta(1)),
        *(decimal.Decimal("1"), decimal.Decimal("1.0"), fractions.Fraction(1, 3), uuid.UUID(int=1)),
        *(types.SimpleNamespace(a=1), ValueError("a"), KeyError("a"), int, float, len, abs, re, re.sub),
        *(functools.partial(abs, 1), functools.partial(abs, 2), "a".upper, "b".upper),
    ]


def other_values():
    return [
        *(Point(1), Point(2), Point(0, 1), Slotted(1), Slotted(2), Thing(x=1, y=0), Tags("ab"), Tags("ac"), Point),
        *(Colour.RED, Colour.GREEN, Pair(1, 2), zoneinfo.ZoneInfo("UTC"), zoneinfo.ZoneInfo("Europe/Oslo")),
        *(np.float64(1), np.float32(1), np.array(1.0), np.array([1.0]), np.array([1]), np.array([1], "u8")),
        *(np.zeros((2, 3)), np.zeros((3, 2)), np.zeros((0, 2)), np.zeros(0), np.array(["a"]), np.array([b"a"])),
        *(np.array([1], "M8[s]"), np.array([1], "M8[D]"), np.array([[1], "a"], object), np.array([[2], "a"], object)),
        *(np.zeros(1, [("a", "i4")]), np.zeros(1, [("b", "i4")]), np.array(["a"], "T"), np.array([1], "g")),
        *(np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0]), np.dtype("f4"), np.sin, np.cos),
        *(np.random.default_rng(1), np.random.default_rng(2), np.ones((1, 1)).view(np.recarray)),
        *(pd.Series([1]), pd.Series([1], name="a"), pd.Series([1], index=[1]), pd.Series([1], dtype="Int64")),
        *(pd.Series([None], dtype="Int64"), pd.Series([0], dtype="Int64"), pd.Series(["a"]), pd.Series(["b"])),
        *(
            pd.Series(["a", None]),
            pd.Series(["a", "None"]),
            pd.Series([1], dtype=object),
            pd.Series(["1"], dtype=object),
        ),
        *(pd.Categorical(["a"]), pd.Categorical(["a"], ["a", "b"]), pd.Categorical(["a"], ordered=True)),
        *(pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [2], "a": [1]}), pd.DataFrame({"a": [2], "b": [1]})),
        *(pd.date_range("2020", periods=2), pd.date_range("2020", periods=2, tz="UTC"), pd.Timestamp("2020")),
        *(pd.MultiIndex([[1, 3], [2]], [[0], [0]]), pd.MultiIndex([[1, 4], [2]], [[0], [0]])),  # unused labels
        *(pd.MultiIndex([[1, 3], [2]], [[0, 1], [0, 0]]), pd.MultiIndex([[3, 1], [2]], [[1, 0], [0, 0]])),
        *(pd.MultiIndex.from_tuples([(1, 2)]), pd.MultiIndex.from_tuples([(1, 2)], names=["a", "b"]), pd.NA, pd.NaT),
        *(
            pd.interval_range(0, 2),
            pd.interval_range(0, 2, closed="left"),
            pd.period_range("2020", periods=2, freq="D"),
        ),
    ]


def test_different_values_have_different_hashes():
    values = [*python_values(), *other_values(), adder(1), adder(2), lambda x: x + 1, lambda x: x + 2]
    seen = {}
    for index, value in enumerate(values):
        digest = hash_value(value)
        assert len(digest) == 16
        assert seen.setdefault(digest, index) == index, (value, values[seen[digest]])


def test_a_value_keeps_its_hash_through_pickle():
    for value in [*python_values(), *other_values()]:
        if value is not re:
            assert hash_value(pickle.loads(pickle.dumps(value))) == hash_value(value), type(value)


def test_hashes_never_change_since_stores_keep_them():
    import distributed  # noqa: F401 (it changes how exceptions are pickled)

    assert hash_value(python_values()).hex() == "8a59436a6ab9913989ffa97b5de1aac4"
    table = pd.DataFrame({"a": [1, 2], "b": [0.5, None], "c": pd.Series(["x", None], dtype=object)})
    assert hash_value([np.arange(6.0).reshape(2, 3), np.int32(1), table]).hex() == "d7898e39acaa925b2fdcc3723d1ac5d1"


@pytest.mark.parametrize("seed", ["1", "2"])
def test_hashes_ignore_the_hash_seed_and_import_nothing_heavy(seed):
    value = "[{'a', 'b', 'c', ('d', 1)}, {frozenset('xyz'): 1}]"
    script = f"""
import sys
from teamster.values.hashing import hash_value
print(hash_value({value}).hex(), *{{'numpy', 'pandas', 'dask', 'cloudpickle'}} & set(sys.modules))"""
    assert python("-c", script, env={"PYTHONHASHSEED": seed}).stdout.split() == [hash_value(eval(value)).hex()]


ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3) | st.binary()
VALUES = st.recursive(
    ATOMS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS, inner), max_leaves=8
)


@given(VALUES, VALUES)
def test_hashes_are_equal_exactly_when_values_are_written_alike(one, other):
    assert (hash_value(one) == hash_value(other)) == (repr(one) == repr(other))
    assert hash_value([one, one]) == hash_value([one, copy.deepcopy(one)])


def test_the_order_of_attributes_is_not_content():
    assert hash_value(Thing(a=1, b=2)) == hash_value(Thing(b=2, a=1))


def test_using_a_value_does_not_change_its_hash():
    matrix, vectorised = scipy.sparse.csr_matrix(([1.0], [0], [0, 1])), np.vectorize(abs, otypes=[int])
    values = [matrix, vectorised, random.gauss, np.random.rand, scipy.stats.norm(0, 1)]
    before = list(map(hash_value, values))
    assert matrix.has_canonical_format
    for call in (lambda: vectorised(1), random.gauss, np.random.rand, values[-1].rvs):
        call()
    assert list(map(hash_value, values)) == before


def test_views_that_only_cloudpickle_knows_hash_by_content():
    for view in (types.MappingProxyType, dict.keys, dict.items):
        assert hash_value(view({"a": 1})) == hash_value(view({"a": 1})) != hash_value(view({"b": 1}))


def test_the_layout_of_an_array_is_not_content():
    array = np.arange(2_000_000.0).reshape(2, 1000, 1000)
    spaced = np.repeat(array, 2, axis=2)[:, :, ::2]
    np.save("array.npy", array)
    mapped = np.load("array.npy", mmap_mode="r")
    assert {hash_value(each) for each in (np.asfortranarray(array), spaced, mapped)} == {hash_value(array)}
    spaced[-1, -1, -1] = 0
    assert hash_value(spaced) != hash_value(array)


def test_padding_between_fields_is_not_content():
    dtype = np.dtype([("a", "u1"), ("b", "u8")], align=True)
    noisy = np.full(16, 255, "u1").view(dtype)
    noisy["a"] = noisy["b"] = 0
    assert hash_value(noisy) == hash_value(np.zeros(1, dtype))


def test_the_layout_of_a_frame_is_not_content():
    whole = pd.DataFrame(np.array([[1.0, 2.0], [3.0, 4.0]]), columns=["a", "b"])
    pieced = pd.DataFrame({"a": [1.0, 3.0]}, index=[0, 1])
    pieced["b"] = [2.0, 4.0]
    assert hash_value(whole) == hash_value(pieced)


def test_large_arrays_are_not_copied():
    array = np.zeros((2000, 4000))
    values = [array, array.T, array.data, pd.Series(array.ravel(), copy=False)]
    tracemalloc.start()
    try:
        hash_value(values)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 4


def test_deep_and_widely_shared_values_hash():
    def nested(bottom, width):
        for _ in range(5000):
            bottom = [bottom] * width
        return bottom

    assert hash_value(nested(1, 2)) == hash_value(nested(1, 2)) != hash_value(nested(2, 2))


def test_cycles_hash_by_their_shape():
    def ring(*labels, back=0):
        things = [Thing(label=label) for label in labels]
        for thing, after in zip(things, [*things[1:], things[back]], strict=True):
            thing.after = after
        return things[0]

    assert hash_value(ring(1, 2, 3)) == hash_value(ring(1, 2, 3))
    assert len({hash_value(each) for each in (ring(1, 2, 3), ring(1, 2, 4), ring(1, 2, 3, back=1))}) == 3


def test_cycles_through_sets_ignore_their_order_and_end():
    def web(size, last):
        things = [Thing(label=label) for label in [*range(size - 1), last]]
        for thing in things:
            thing.neighbours = set(things)
        return things[0]

    webs = [web(4, "a") for _ in range(20)]
    assert len({hash_value(each) for each in webs}) == 1
    assert hash_value(web(12, "a")) != hash_value(web(12, "b"))


def test_paths_in_the_project_count_as_relative():
    def inside(root):
        return [root, root / "a", f"{root}/a", (1, f"{root}"), tm.File(root / "a"), {"k": Point(root / "b")}]

    one, other = Path("/one"), Path("/some/other")
    assert hash_value(inside(one), one) == hash_value(inside(other), other)
    assert hash_value(tm.File("/one/a"), one) == hash_value(tm.File("./a", temporary=True), one)
    assert hash_value("cat /one/a", one) == hash_value("cat /some/other/a", other)
    assert hash_value("/mnt/one/a", one) == hash_value("/mnt/one/a", other)
    assert hash_value("/one/a", one) != hash_value("a", one)
    assert hash_value(Path("/one2/a"), one) == hash_value(Path("/one2/a"))


def test_files_are_found_anywhere_and_count_with_their_content():
    files = [tm.File(name) for name in "abcd"]
    value = {files[0]: Point({files[1]}), "table": pd.DataFrame({"file": [files[2]]}), "call": adder(files[3])}
    found = []
    before = Hasher(on_file=lambda file: found.append(file) or b"1").digest(value)
    assert sorted(found) == files
    assert Hasher(on_file=lambda file: b"2" if file.name == "c" else b"1").digest(value) != before


def test_code_inside_a_value_counts_as_the_hook_says():
    for value in (adder, [Point], {"a": Point(1)}, Colour.RED, Pair(1, 2), functools.cache(adder)):
        assert Hasher(on_code=lambda code: b"1").digest(value) != Hasher(on_code=lambda code: b"2").digest(value)


def test_a_script_has_one_name_however_it_is_run():
    files = {
        "pipeline.py": "import a, datetime\nclass C: pass\nvalue = [C(), a.D(), datetime.date.min]",
        "a.py": "class D: 0",
    }
    hashes, names = set(), set()
    for name in ("__main__", "__pipeline__"):
        with loaded(".", files, name) as script:
            hashes.add(Hasher(on_name=names.add).digest(script.value))
    assert len(hashes) == 1
    assert names == {"__main__:C", "a:D"}


def test_an_unhashable_part_is_named_with_its_place():
    with pytest.raises(tm.TeamsterError, match=re.escape("the lock at value['runs'][1].x (cannot pickle")):
        hash_value({"a": 1, "runs": [0, Point(threading.Lock())]})
    with write("a.txt", "").open() as file, pytest.raises(tm.TeamsterError, match="generator"):
        hash_value(line for line in file)
