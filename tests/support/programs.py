"""Programs from the system that some tests need."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from support import PATIENCE, write

_CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
)


def need(found, what):
    if not found:
        give_up = pytest.fail if os.environ.get("TEAMSTER_TEST_NO_SKIP") else pytest.skip
        give_up(f"needs {what}")
    return found


def in_browser(page, script, widths=(1200,)):
    """At each width, what `script` returns as a function of the loaded page's `window` and `document`."""
    browser = need(shutil.which("chromium") or shutil.which("chromium-browser"), "chromium on PATH")
    frames = "".join(f'<iframe src="{page.name}" width="{width}" height="900"></iframe>' for width in widths)
    harness = write(
        page.with_name("harness.html"),
        f"""<!doctype html><meta charset="utf-8">{frames}<output></output><script>
        function look(window, document) {{ {script} }}
        onload = () => {{
            const seen = [...document.querySelectorAll("iframe")].map(f => look(f.contentWindow, f.contentDocument));
            document.querySelector("output").textContent = JSON.stringify(seen);
        }};
        </script>""",
    )
    flags = [*_CHROMIUM_FLAGS.split(), f"--user-data-dir={page.parent / 'browser'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # it refuses to start as root otherwise
    done = subprocess.run([browser, *flags, harness.as_uri()], capture_output=True, text=True, timeout=2 * PATIENCE)
    seen = re.search(r"<output>(.+?)</output>", done.stdout, re.S)
    assert seen, done.stdout + done.stderr
    return json.loads(html.unescape(seen[1]))
