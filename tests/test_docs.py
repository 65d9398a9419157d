"""The manual's code runs, and its links lead somewhere. CONTRIBUTING.md describes the convention for code blocks."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import pytest

from teamster.model.config import load_config

from support import ROOT, python, shim, write

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
ALL_PAGES = sorted({*MANUAL, *ROOT.glob("*.md"), *ROOT.glob("examples/*/README.md"), *ROOT.glob("testbed/*.md")})
_BLOCK = re.compile(r"^( *<!-- not run -->\n+)?( *)```(\w*)[^\n]*\n(.*?)^\2```$", re.M | re.S)


@dataclass
class Block:
    language: str
    text: str
    runs: bool

    @property
    def file(self):
        named = re.match(r"# ([\w./-]+\.(?:py|toml|txt))(?![\w./-])", self.text)
        return named[1] if named and self.language in ("python", "toml", "bash") else None


def blocks_of(text):
    return [Block(match[3], textwrap.dedent(match[4]), not match[1]) for match in _BLOCK.finditer(text)]


def run_page(text, scratch):
    """Files are written and commands run at their place among the Python blocks, which share one process."""
    steps, has_python = [], False
    for number, block in enumerate(blocks_of(text)):
        if block.language == "toml" and (block.runs or block.file == "teamster.toml"):
            load_config(write(scratch / f"toml{number}" / "teamster.toml", block.text).parent)
        if not block.runs:
            continue
        if block.file:
            steps.append(f"_docs.write({block.file!r}, {block.text!r})")
        elif block.language == "python":
            steps.append(block.text)
            has_python = True
        elif block.language == "console":
            commands = re.findall(r"^\$ ((?:teamster|python)\b.*)", block.text.replace("\\\n", " "), re.M)
            steps += [f"_docs.command({command!r})" for command in commands]
    if not has_python and not any(step.startswith("_docs.command") for step in steps):
        return
    # A page's own files may not be touched by what runs them, so that lives in another folder.
    tools = scratch / "tools"
    write(tools / "_docs.py", _HELPERS)
    shim(tools, "teamster", f'exec {shlex.quote(sys.executable)} -m teamster "$@"\n')
    shim(tools, "python", f'exec {shlex.quote(sys.executable)} "$@"\n')
    script = write(scratch / "page" / "page.py", "\n".join(["import _docs", *steps]))
    environment = {
        "TEAMSTER_BACKEND": "local",
        "PATH": f"{tools}:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tools), os.environ.get("PYTHONPATH")])),
    }
    python(script, cwd=script.parent, env=environment, stdin=subprocess.DEVNULL)


_HELPERS = """
    import importlib, pathlib, subprocess

    def write(name, text):
        pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(name).write_text(text, encoding="utf-8")
        importlib.invalidate_caches()

    def command(line):
        subprocess.run(["bash", "-o", "pipefail", "-c", line], check=True)
"""


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", _BLOCK.sub("", page.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", _BLOCK.sub("", page.read_text(encoding="utf-8")))
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", prose) + re.findall(r'(?:src|href)="([^"]+)"', prose):
        if not re.match(r"\w+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors_of(target)):
                broken.append(link)
    return broken


def _name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", MANUAL, ids=_name)
def test_the_code_of_a_page_runs(page, tmp_path):
    run_page(page.read_text(encoding="utf-8"), tmp_path)


@pytest.mark.quick
@pytest.mark.parametrize("page", ALL_PAGES, ids=_name)
def test_the_links_of_a_page_lead_somewhere(page):
    assert broken_links(page) == []


@pytest.mark.quick
def test_the_manual_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL) < 27_000


@pytest.mark.parametrize(
    "text",
    [
        "```python\nx = 1\n```\n```python\nassert x == 2\n```\n",
        "- in a list:\n\n  ```python\n  # helper.py\n  1 / 0\n  ```\n\n```python\nimport helper\n```\n",
        "```console\n$ teamster no-such-command\n```\n",
        "```toml\nbakend = 'slurm'\n```\n",
    ],
)
def test_a_wrong_page_fails(text, tmp_path):
    with pytest.raises(Exception, match=r"AssertionError|ZeroDivisionError|No such command|bakend"):
        run_page(text, tmp_path)


def test_a_wrong_link_is_found():
    write("other.md", "# The `store`'s format\n")
    page = write("page.md", "[a](other.md#the-stores-format) [b](other.md#nope) [c](gone.md) [d](https://example.org)")
    assert broken_links(Path(page)) == ["other.md#nope", "gone.md"]


@pytest.mark.quick
def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"))
    assert named and [name for name in named if not (ROOT / "src" / "teamster" / name).is_file()] == []
