"""Results and exceptions whose own code runs on the driver."""

import threading

threads_seen = []
"""In this process: each method of a noted object that has run, with the name of its thread."""


def _note(method):
    threads_seen.append((method, threading.current_thread().name))


def _unpickle(kind):
    _note("unpickle")
    return kind()


def raise_error(error):
    raise error


class Unpicklable:
    """Unpickling it calls a function."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


class Noted:
    def __reduce__(self):
        _note("pickle")
        return _unpickle, (type(self),)

    def __del__(self):
        _note("del")


class NotedError(Noted, Exception):
    def __repr__(self):
        _note("repr")
        return "a noted error"
