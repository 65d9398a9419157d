"""The `notify` command, with the examples that the manual gives."""

import http.server
import os
import re
import threading
from pathlib import Path

import pytest

import teamster as tm
from teamster.runs import notify

from support import ROOT, shim, write


def run_with(setting):
    write("teamster.toml", setting)
    pipeline = tm.Pipeline(root=".")
    pipeline.files("inputs", "*.toml")
    pipeline.run()
    return tm.Run(root=".")


def example(program):
    return re.search(rf"^notify = '{program} .*", (ROOT / "docs/long-runs.md").read_text(), re.M)[0]


def test_the_webhook_example_posts_the_summary(monkeypatch):
    bodies = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/hook")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        run = run_with(example("curl"))
        server.shutdown()
    (body,) = bodies
    assert run.id in body and "finished" in body and "inputs" in body


def test_the_mail_example_has_a_subject_and_the_summary(tmp_path, monkeypatch):
    shim(tmp_path / "bin", "mail", '{ printf "%s\\n" "$@"; cat; } > sent')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    run = run_with(example("mail"))
    sent = Path("sent").read_text()
    assert sent.startswith("-s\nteamster: end, run finished\nme@example.org\n") and run.id in sent


@pytest.mark.parametrize(
    ("command", "warning"),
    [("echo no route >&2; exit 3", "failed with status 3: no route"), ("sleep 60", "was stopped")],
)
def test_a_command_that_fails_or_hangs_only_warns(command, warning, monkeypatch):
    if "sleep" in command:
        monkeypatch.setattr(notify, "TIMEOUT", 0.1)
    with pytest.warns(tm.TeamsterWarning, match=f"`notify` command {warning}"):
        assert run_with(f"notify = '{command}'").state == "finished"
