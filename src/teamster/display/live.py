"""The one thread that shows progress on standard error, however many runs and maps there are."""

import atexit
import sys
import threading
import time
from contextlib import suppress

from teamster.display.screens import Screen, screen_for
from teamster.display.text import Line, as_text
from teamster.display.views import ProgressView
from teamster.journal.log import Journal

FRAME = 0.2
FIRST_LOG_INTERVAL = 10.0
MAX_LOG_INTERVAL = 300.0
"""A log gets a summary at intervals that double from the first figure to this one."""
_PAUSE_FACTOR = 20
"""The pause between frames is so many times what a frame takes, so that drawing does not slow the scheduler."""


class ProgressDisplay:
    """Owns the screen and the views on it. Any thread may add or remove a view; its own thread draws them."""

    def __init__(self) -> None:
        self._views: list[ProgressView] = []
        self._lock = threading.RLock()
        self._screen: Screen | None = None
        self._emptied = threading.Event()
        self._interval = self._next_summary = 0.0
        atexit.register(self._clear)

    def add(self, view: ProgressView) -> None:
        with self._lock:
            if not self._follows(view.journal):
                view.journal.listeners.append(view.feed.on_event)
            self._views.append(view)
            if len(self._views) == 1:
                self._screen, self._emptied = screen_for(sys.stderr), threading.Event()
                self._interval, self._next_summary = FIRST_LOG_INTERVAL, time.monotonic() + FIRST_LOG_INTERVAL
                threading.Thread(target=self._run, args=(self._emptied,), name="teamster-progress", daemon=True).start()

    def remove(self, view: ProgressView) -> None:
        with self._lock, suppress(OSError, ValueError):  # standard error may be closed
            if view not in self._views:
                return
            self._views.remove(view)
            if not self._follows(view.journal):
                view.journal.listeners.remove(view.feed.on_event)
            if not self._views:
                self._emptied.set()
            self._print_messages(view)
            if self._screen is None:
                self._log(view.closing_lines())
                return
            has_worked = any(target.state != "current" for target in view.targets)
            lines = (view.table(self._screen.height, final=True) if has_worked else []) + view.closing_lines()
            if not self._views:
                self._screen.close(lines)
            elif lines:
                self._screen.say(lines)

    def _clear(self) -> None:
        """A map whose results nobody takes must not leave the terminal without its cursor."""
        for view in list(self._views):
            self.remove(view)

    def _run(self, emptied: threading.Event) -> None:
        pause = FRAME
        while not emptied.wait(pause):
            began = time.thread_time()
            with self._lock, suppress(OSError, ValueError):
                if not emptied.is_set():
                    self._frame()
            pause = min(max(FRAME, _PAUSE_FACTOR * (time.thread_time() - began)), 5 * FRAME)

    def _frame(self) -> None:
        for view in list(self._views):
            self._print_messages(view)
            if view.is_over:
                self.remove(view)
        active = [view for view in self._views if view.is_active]
        if self._screen and active:
            room = max(self._screen.height // len(active), 2)
            self._screen.draw([line for view in active for line in view.table(room)])
        elif active and time.monotonic() >= self._next_summary:
            self._log([line for view in active for line in view.summary_lines()])
            self._interval = min(2 * self._interval, MAX_LOG_INTERVAL)
            self._next_summary = time.monotonic() + self._interval

    def _follows(self, journal: Journal) -> bool:
        return any(view.journal is journal for view in self._views)

    def _print_messages(self, view: ProgressView) -> None:
        view.refresh()
        if messages := view.feed.messages(view.quiet):
            if self._screen:
                self._screen.say(messages)
            else:
                print(as_text(messages), file=sys.stderr, flush=True)
        if self._screen is None:
            self._log(view.finished_lines())

    @staticmethod
    def _log(lines: list[Line]) -> None:
        if lines:
            stamp = time.strftime("[%H:%M:%S] ")
            print(as_text([[(stamp, ""), *line] for line in lines]), file=sys.stderr, flush=True)


DISPLAY = ProgressDisplay()
