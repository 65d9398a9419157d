"""Replaying what real batch systems have printed. The format is described in tests/transcripts/README.md."""

import re

from teamster.backends import backend_class
from teamster.backends.commands import Reply

from support import ROOT

_ENTRY = re.compile(r"^\$ ([^\n]*)\n(?:\[stdout\]\n(.*?))?(?:\[stderr\]\n(.*?))?\[exit (-?\d+)[^\]\n]*\]$", re.M | re.S)


def entries(file):
    """Each command of a transcript, with its reply."""
    text = (ROOT / "tests" / "transcripts" / file).read_text().replace("[no final newline]\n", "")
    return [(line, Reply(line.split()[0], int(status), out, err)) for line, out, err, status in _ENTRY.findall(text)]


def recorded(file, command, occurrence=0):
    return [reply for line, reply in entries(file) if line.startswith(command)][occurrence]


def says(out="", err="", status=0):
    return Reply("command", status, out, err)


class Replay:
    """Answers each command with the reply whose key starts its line. Any other is one that the site forbids."""

    def __init__(self, backend, replies):
        self.replies, self.calls = replies, []
        backend.commands.run = self.run
        backend.commands.user = "alice"

    def run(self, *words, **options):
        self.calls.append(line := " ".join(words))
        return next(
            (reply for key, reply in self.replies.items() if line.startswith(key)), says(err="denied", status=1)
        )


def replaying(name, replies, **site):
    backend = backend_class(name)(site)
    return backend, Replay(backend, replies)
