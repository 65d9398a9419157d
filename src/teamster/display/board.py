"""The one thread that shows progress on standard error, however many runs and maps there are."""

import atexit
import sys
import threading
import time
from contextlib import suppress

from teamster.display.screens import Screen, screen_for
from teamster.display.subjects import Subject
from teamster.display.text import Line, as_text
from teamster.journal.log import Journal

FRAME = 0.2
FIRST_BULLETIN = 10.0
SLOWEST_BULLETIN = 300.0
"""A log gets a bulletin at intervals that double from the first figure to this one."""
_REST = 20
"""Between frames, as a multiple of the time that one takes: the driver shares the interpreter."""


class ProgressDisplay:
    def __init__(self) -> None:
        self._subjects: list[Subject] = []
        self._lock = threading.RLock()
        self._screen: Screen | None = None
        self._emptied = threading.Event()
        self._interval = self._next_bulletin = 0.0
        atexit.register(self._clear)

    def add(self, subject: Subject) -> None:
        with self._lock:
            if not self._follows(subject.journal):
                subject.journal.listeners.append(subject.feed.hear)
            self._subjects.append(subject)
            if len(self._subjects) == 1:
                self._screen, self._emptied = screen_for(sys.stderr), threading.Event()
                self._interval, self._next_bulletin = FIRST_BULLETIN, time.monotonic() + FIRST_BULLETIN
                threading.Thread(target=self._run, args=(self._emptied,), name="teamster-progress", daemon=True).start()

    def remove(self, subject: Subject) -> None:
        with self._lock, suppress(OSError, ValueError):  # standard error may be closed
            if subject not in self._subjects:
                return
            self._subjects.remove(subject)
            if not self._follows(subject.journal):
                subject.journal.listeners.remove(subject.feed.hear)
            if not self._subjects:
                self._emptied.set()
            self._tell(subject)
            if self._screen is None:
                self._log(subject.last_words())
                return
            has_worked = any(target.state != "current" for target in subject.targets)
            lines = (subject.table(self._screen.height, final=True) if has_worked else []) + subject.last_words()
            if not self._subjects:
                self._screen.close(lines)
            elif lines:
                self._screen.say(lines)

    def _clear(self) -> None:
        """A map whose results nobody takes must not leave the terminal without its cursor."""
        for subject in list(self._subjects):
            self.remove(subject)

    def _run(self, emptied: threading.Event) -> None:
        pause = FRAME
        while not emptied.wait(pause):
            began = time.thread_time()
            with self._lock, suppress(OSError, ValueError):
                if not emptied.is_set():
                    self._frame()
            pause = min(max(FRAME, _REST * (time.thread_time() - began)), 5 * FRAME)

    def _frame(self) -> None:
        for subject in list(self._subjects):
            self._tell(subject)
            if subject.is_over:
                self.remove(subject)
        at_work = [subject for subject in self._subjects if subject.is_at_work]
        if self._screen and at_work:
            room = max(self._screen.height // len(at_work), 2)
            self._screen.draw([line for subject in at_work for line in subject.table(room)])
        elif at_work and time.monotonic() >= self._next_bulletin:
            self._log([line for subject in at_work for line in subject.bulletin()])
            self._interval = min(2 * self._interval, SLOWEST_BULLETIN)
            self._next_bulletin = time.monotonic() + self._interval

    def _follows(self, journal: Journal) -> bool:
        return any(subject.journal is journal for subject in self._subjects)

    def _tell(self, subject: Subject) -> None:
        subject.look()
        if messages := subject.feed.messages(subject.quiet):
            if self._screen:
                self._screen.say(messages)
            else:
                print(as_text(messages), file=sys.stderr, flush=True)
        if self._screen is None:
            self._log(subject.news())

    @staticmethod
    def _log(lines: list[Line]) -> None:
        if lines:
            stamp = time.strftime("[%H:%M:%S] ")
            print(as_text([[(stamp, ""), *line] for line in lines]), file=sys.stderr, flush=True)


BOARD = ProgressDisplay()
