import functools
import inspect
import itertools

import pytest

import teamster as tm
from teamster.pipeline.definition import graph_of

pytestmark = pytest.mark.quick


def plain(a, b=1, c=2):
    local = a
    return local


@pytest.mark.parametrize(
    "function",
    [
        plain,
        lambda: 0,
        lambda a, b: lambda: a,
        lambda a, /, b=1: 0,
        lambda a, *, b: 0,
        lambda a, *more, **named: 0,
        functools.partial(plain, 1),
    ],
)
def test_arguments_are_named_and_refused_as_python_does(function):
    pipeline = tm.Pipeline()
    keywords = [(), ("a",), ("b",), ("c", "a"), ("c", "b"), ("local",), ("b", "a", "c")]
    for number, (count, names) in enumerate(itertools.product(range(5), keywords)):
        args, kwargs = range(count), {name: name for name in names}
        try:
            expected = inspect.signature(function).bind(*args, **kwargs).arguments
        except TypeError:
            with pytest.raises(tm.ConfigError, match="do not suit"):
                pipeline.add(f"t{number}", function, *args, **kwargs)
        else:
            pipeline.add(f"t{number}", function, *args, **kwargs)
            named = graph_of(pipeline).targets[f"t{number}"].named_arguments()
            assert list(named.items()) == list(expected.items())
