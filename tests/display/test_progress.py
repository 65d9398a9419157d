import io
import re
import sys
import threading
from types import SimpleNamespace

import pytest

from teamster.display import live, map_progress, progress
from teamster.journal import events

from support import python, wait_until, write
from support.journals import Script


class Stream(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.terminal, self.writers = terminal, set()

    def isatty(self):
        return self.terminal

    def write(self, text):
        self.writers.add(threading.current_thread().name)
        return super().write(text)

    def shows(self, text):
        return wait_until(lambda: text in re.sub(r"\x1b\[[\d;?]*\w", "", self.getvalue()))


@pytest.fixture
def stderr(monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "100", "LINES": "12", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(live, "FRAME", 0.01)
    monkeypatch.setattr(live, "FIRST_LOG_INTERVAL", 0.01)

    def replace(terminal):
        monkeypatch.setattr(sys, "stderr", stream := Stream(terminal))
        return stream

    return replace


def start_work(run, others=0):
    run.wait(3600)  # after the display began
    run.plan({f"old{n}": [] for n in range(others)} | {"[red]clean": [], "fit": ["[red]clean"]})
    for n in range(others):
        run.progress(f"old{n}", skipped=1)
    run.progress("[red]clean", total=4, built=1)
    run.progress("fit", upstream=["[red]clean"])
    return run.begin("[red]clean", run.running_job(cores=2))


def end_work(run, batch):
    run.finish(batch)
    run.progress("[red]clean", total=4, built=4)
    run.progress("fit", built=1)


def test_a_log_gets_plain_lines_and_never_from_the_writers_thread(stderr):
    run, log = Script(), stderr(terminal=False)
    with progress(run.journal):
        batch = start_work(run)
        run.write(events.Notice, text="took over 2 jobs")
        log.shows("] [red]clean: 1 built, 1 running, 2 waiting\n")
        log.shows("] pool cpu: 1 job running, 1 of 2 cores busy\n")
        assert log.writers == {"teamster-progress"}
        end_work(run, batch)
    text = log.getvalue()
    assert text.count("clean: 4 built") == text.count("teamster: took over 2 jobs") == 1
    assert text.endswith("Targets: 2 built.\n") and text.isascii() and not re.search("[\x1b\r]", text)
    assert run.journal.listeners == []


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_shows_what_is_active_within_its_height(stderr, monkeypatch, no_colour):
    monkeypatch.setenv("NO_COLOR", no_colour)
    run, terminal = Script(), stderr(terminal=True)
    with progress(run.journal):
        batch = start_work(run, others=50)
        terminal.shows("[red]clean  ━━━━━───────────────  1 built, 1 running, 2 waiting")
        terminal.shows("and 44 more targets: 44 up to date")
        terminal.shows("waits for [red]clean")
        end_work(run, batch)
    text = terminal.getvalue()
    assert bool(re.search(r"\x1b\[[\d;]*m", text)) != bool(no_colour)
    assert text.rfind("\x1b[?25h") > text.rfind("\x1b[?25l") >= 0, "the cursor is back"
    assert sys.stderr is terminal and text.endswith("Targets: 2 built, 50 up to date.\n")


@pytest.mark.parametrize("quiet", [False, True])
def test_remedies_and_notices_are_shown_and_quiet_keeps_only_warnings(stderr, quiet):
    run, log = Script(), stderr(terminal=False)
    with progress(run.journal, quiet):
        end_work(run, start_work(run))
        run.write(events.Notice, text="a hint")
        lost = {"group": "fit", "label": "fit", "pool": "cpu", "job": "1", "cause": "memory"}
        run.write(events.TaskLost, **lost, message="fit ran out\nlog", remedy="it gets 2GB")
        run.write(events.Notice, text="slurm does not answer", level="warning")
    if quiet:
        assert log.getvalue() == "teamster: slurm does not answer\n"
    else:
        assert "teamster: a hint\nteamster: fit ran out; it gets 2GB\nteamster: slurm does not" in log.getvalue()


def test_a_flood_of_remedies_is_cut_short(stderr):
    run, log = Script(), stderr(terminal=False)
    with progress(run.journal):
        for n in range(100):
            lost = {"group": "fit", "label": f"fit[{n}]", "pool": "cpu", "job": "1", "cause": "node"}
            run.write(events.TaskLost, **lost, message="it was lost", remedy="it runs again")
    assert log.getvalue().count("\n") == 6 and "teamster report" in log.getvalue()


def test_a_notebook_gets_one_output_that_is_updated(stderr, monkeypatch):
    shown, updates, log = [], [], stderr(terminal=False)

    def display(bundle, raw, display_id):
        shown.append(bundle)
        return SimpleNamespace(update=lambda bundle, raw: updates.append(bundle))

    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    run = Script()
    with progress(run.journal):
        batch = start_work(run)
        run.begin("<b>chore", "job")
        wait_until(lambda: any("&lt;b&gt;chore" in bundle["text/html"] for bundle in shown + updates))
        end_work(run, batch)
    assert len(shown) == 1 and "Targets: 2 built." in updates[-1]["text/plain"] and log.getvalue() == ""


def test_maps_share_the_screen_and_end_without_their_results_being_taken(stderr):
    run, terminal, finished = Script(), stderr(terminal=True), {"f": 1, "g": 2}
    run.begin("f", run.running_job())
    maps = [map_progress(run.journal, lambda: iter("abc"), lambda n=name: (n, finished[n], 3)) for name in "fg"]
    terminal.shows("1 done, 1 running, 1 waiting")
    terminal.shows("2 done, 1 waiting")
    run.write(events.Notice, text="only once")
    finished["f"] = 3
    terminal.shows("f: 3 calls in")
    assert next(maps[1]) == "a"
    maps[1].close()
    terminal.shows("g: 2 of 3 calls in")
    assert list(maps[0]) == ["a", "b", "c"]
    assert terminal.getvalue().count("only once") == 1 and run.journal.listeners == []


def test_a_run_with_nothing_to_do_draws_nothing_even_in_a_terminal():
    program = """
        import sys, teamster as tm
        sys.stderr.isatty = lambda: True
        pipeline = tm.Pipeline()
        pipeline.files("all", "*.py")
        pipeline.run()
        pipeline.run()
        assert not {"rich", "distributed"} & {*sys.modules}
    """
    done = python(write("program.py", program), env={"TERM": "xterm", "NO_COLOR": "1"})
    assert done.stderr.endswith("\nEverything is up to date (1 target).\n")
