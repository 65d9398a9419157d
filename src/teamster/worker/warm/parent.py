"""The parent: it does a task's imports once, forks a slot for each request, and tells how each one ended.

It answers in lines of words: `ready`, `refused STEP REASON`, `started PID`, `stale` and `exited PID STATUS`.
"""

import ctypes
import gc
import multiprocessing
import os
import select
import signal
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

import msgspec

from teamster.values import last_collection
from teamster.values.project import file_of, is_installed
from teamster.values.variables import SLOT_VARIABLE
from teamster.worker.start_request import StartRequest, become_slot, receive_request
from teamster.worker.warm import known
from teamster.worker.warm.hazards import HazardWatch, count_threads, open_descriptors
from teamster.worker.warm.plan import Conditions, Step
from teamster.worker.warm.preloaded import LoadedStep, PreloadedModules

# A batch system sends these to all of a job's processes. The parent must outlive its slots, to tell how they ended.
_IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_ARROW_ALLOCATOR = "JE_ARROW_MALLOC_CONF"
_AWAIT_SLOTS = """
import os, sys
try:
    while True:
        pid, status = os.wait()
        os.write(int(sys.argv[1]), b"exited %d %d\\n" % (pid, os.waitstatus_to_exitcode(status)))
except OSError:
    pass
"""


class _Unsafe(Exception):
    """An import has done what the message says."""


class WarmParent:
    """Owns the imported modules and the slots that it has forked. It has one thread."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._steps: list[LoadedStep] = []
        # An installer changes these folders, and an editor changes a module's file.
        self._versions = _versions(folder for folder in sys.path if is_installed(f"{folder}/"))

    def load(self, steps: list[Step]) -> bool:
        job_log = os.dup(2)
        with tempfile.TemporaryFile() as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        hazards, own = HazardWatch(), Conditions.now()
        try:
            for step in steps:
                self._import(step, hazards)
                own.establish()
                if hazard := hazards.find():
                    raise _Unsafe(hazard)
        except BaseException as error:
            reason = str(error) if isinstance(error, _Unsafe) else f"raises {error!r}"
            self._say(f"refused {steps.index(step)} importing {step.module} {' '.join(reason.split())}")
            return False
        hazards.close()
        os.dup2(job_log, 2)
        modules = [module for step in self._steps for module in step.modules.values()]
        self._versions |= _versions(filter(None, map(known.file_of_module, modules)))
        for loaded in reversed(self._steps):
            loaded.hide()
        self._say("ready")
        return True

    def _import(self, step: Step, hazards: HazardWatch) -> None:
        step.conditions.establish()
        before, filters = set(sys.modules), list(warnings.filters)
        if _ARROW_ALLOCATOR in os.environ:
            import_module(step.module)
        else:  # its allocator would start a thread, which it does without in a forked child anyway
            os.putenv(_ARROW_ALLOCATOR, "background_thread:false")
            import_module(step.module)
            os.unsetenv(_ARROW_ALLOCATOR)
        added = {name: module for name, module in list(sys.modules.items()) if name not in before}
        if any(map(file_of, added.values())):
            raise _Unsafe("imports a module of the project")
        if unknown := known.unknown(added):
            raise _Unsafe(f"imports {unknown[0]}")
        modules = {name: module for name, module in added.items() if not known.is_standard(name)}
        loaded = LoadedStep(
            name=step.module,
            before=step.conditions,
            after=Conditions.now(),
            modules=modules,
            warning_filters=[each for each in warnings.filters if each not in filters],
            draws=hazards.take_draws(),
            generators=_new_unseeded_generators(),
            is_compiled=any(map(known.is_compiled, modules.values())),
        )
        self._steps.append(loaded)
        warnings.filters[:] = filters  # type: ignore[index]

    def module_names(self) -> set[str]:
        return {*sys.modules, *(name for step in self._steps for name in step.modules)}

    def serve(self) -> tuple[StartRequest, list[int]]:
        """Returns in each forked slot, and never in the parent."""
        child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        handlers = {number: signal.signal(number, signal.SIG_IGN) for number in _IGNORED}
        handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.set_wakeup_fd(wake)
        own_descriptors = open_descriptors() - {0, 1, 2, self._control.fileno()}
        gc.freeze()  # so that a slot's collections do not copy the pages of these objects
        gc.enable()
        while True:
            readable = select.select([self._control.fileno(), child_ended], [], [])[0]
            if child_ended in readable:
                os.read(child_ended, 4096)
                self._reap()
            if self._control.fileno() in readable and (received := self._fork()):
                break
        signal.set_wakeup_fd(-1)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        self._control.close()
        for descriptor in own_descriptors:
            os.close(descriptor)
        _set_mark(received[0].mark)
        multiprocessing.current_process().authkey = os.urandom(32)
        vars(threading.main_thread())["_native_id"] = threading.get_native_id()  # older Pythons keep the parent's
        PreloadedModules(self._steps, received[0].notes_file)
        return received

    def _fork(self) -> tuple[StartRequest, list[int]] | None:
        if (received := receive_request(self._control)) is None:
            self._retire()
        if count_threads() > 1 or _versions(self._versions) != self._versions:
            self._say("stale")
        elif pid := os.fork():
            os.setpgid(pid, pid)
            self._say(f"started {pid}")
        else:
            os.setpgid(0, 0)
            return received
        for descriptor in received[1]:
            os.close(descriptor)
        return None

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._say(f"exited {ended[0]} {os.waitstatus_to_exitcode(ended[1])}")

    def _retire(self) -> NoReturn:
        """A bare interpreter waits for the slots that still run, so that this one's memory is free."""
        self._control.set_inheritable(True)
        os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _AWAIT_SLOTS, str(self._control.fileno())])

    def _say(self, line: str) -> None:
        self._control.sendall(line.encode(errors="replace") + b"\n")


def _new_unseeded_generators() -> list[Any]:
    """Of the objects made since the last call. A seed from the system has 128 bits, one in source code far fewer."""
    objects, module = gc.get_objects(), sys.modules.get("numpy.random")
    gc.freeze()
    generators = [each for each in objects if issubclass(type(each), module.BitGenerator)] if module else []
    seeds = (getattr(getattr(each, "seed_seq", None), "entropy", None) for each in generators)
    return [each for each, seed in zip(generators, seeds, strict=True) if isinstance(seed, int) and seed >> 64]


def _versions(paths: Iterable[str]) -> dict[str, tuple[int, int, int] | None]:
    versions: dict[str, tuple[int, int, int] | None] = dict.fromkeys(paths)
    for path in versions:
        try:
            status = os.stat(path)
        except OSError:
            continue
        versions[path] = status.st_ino, status.st_size, status.st_mtime_ns
    return versions


def _set_mark(mark: str) -> None:
    """Other processes see a process's variables as they were at its start, so that memory is written over."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(SLOT_VARIABLE.encode()), mark.encode(), len(os.environ[SLOT_VARIABLE]))
    os.environ[SLOT_VARIABLE] = mark


def _open_files() -> set[tuple[int, int]]:
    return {(status.st_dev, status.st_ino) for status in map(os.fstat, open_descriptors())}


def _leave(files_of_slot: set[tuple[int, int]]) -> None:
    """Python's own cleanup writes to every page, each of which is then copied. C's exit handlers still run.

    A file that is still open may have a buffer in compiled code, as PyArrow's do, which only that cleanup writes.
    """
    if _open_files() <= files_of_slot:
        ctypes.PyDLL(None).exit(0)


def main() -> None:
    gc.disable()
    parent = WarmParent(control := socket.socket(fileno=int(sys.argv.pop())))
    length = int.from_bytes(control.recv(8, socket.MSG_WAITALL), "big")
    if not parent.load(msgspec.msgpack.decode(control.recv(length, socket.MSG_WAITALL), type=list[Step])):
        os._exit(0)
    inherited = parent.module_names()
    request, descriptors = parent.serve()
    files_of_slot = _open_files()
    try:
        become_slot(request, descriptors)
    except BaseException:
        gc.unfreeze()
        raise
    last_collection.end_forked_process(inherited, lambda: _leave(files_of_slot))
