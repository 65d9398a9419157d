import traceback

import pytest

from teamster.values.wire import pickle_failure, unpickle_failure

pytestmark = pytest.mark.quick


def divide(a, b, c):
    return a / b / c


def recurse(depth):
    return recurse(depth - 1) if depth else {}["missing"]


def chained(explicitly):
    try:
        divide(1, 0, 1)
    except ZeroDivisionError as error:
        if explicitly:
            raise ValueError("outer") from error
        recurse(1)


def grouped(count):
    errors = [raised_by(recurse, depth) for depth in range(count)]
    errors[0].add_note("a note")
    raise ExceptionGroup("several", [*errors, ExceptionGroup("inner", [raised_by(chained, True)])])


def circular():
    first, second = raised_by(recurse, 0), raised_by(divide, 1, 0, 0)
    first.__cause__, second.__cause__ = second, first
    raise RuntimeError from first


def raised_by(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error


def test_each_failure_has_the_text_that_python_prints_whatever_failed_before_it():
    calls = [(divide, 1, 0, 1), (divide, 1, 1, 0), (divide, 1, "a", 1), (recurse, 2), (recurse, 9), (chained, True)]
    calls += [(chained, False), (grouped, 2), (circular,), (compile, "1 +", "text", "exec"), (int, "x"), (int, "y")]
    for call in calls * 2:
        error = raised_by(*call)
        printed = "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next))
        assert str(unpickle_failure(pickle_failure(error)).__cause__) == f"in the task:\n\n{printed.rstrip()}"
