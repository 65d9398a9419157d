import importlib
import linecache
import sys
from pathlib import Path

import pytest

import teamster as tm
from teamster.fingerprint import Fingerprinter, syntax

from support import ROOT, python, write
from support.fingerprints import fingerprint, loaded

# As much of the language as fits, and all whose tree differs between versions of Python.
VARIED = r"""
import abc, contextlib, dataclasses, enum, functools, os, re, typing
from pathlib import Path
WORDS = {"alpha", "beta", "gamma", "delta"}
ORDERED = list(WORDS)
DATA = Path(__file__).parent / "data"
PATTERN = re.compile("a+")
T = typing.TypeVar("T")
class Kind(enum.IntFlag):
    A = enum.auto()
class Pair(typing.NamedTuple):
    a: int = 1
    def twice(self): return self.a * 2
class Shape(typing.Protocol):
    def area(self): ...
class Row(typing.TypedDict):
    a: int
class Base(abc.ABC, typing.Generic[T]):
    @abc.abstractmethod
    def run(self): "Nothing."
@dataclasses.dataclass(frozen=True, order=True, slots=True)
class Model(Base[int]):
    k: int = 2
    tags: list = dataclasses.field(default_factory=list)
    def run(self): self.seen = super().run()
    @property
    def size(self): return len(self.tags)
MODEL = Model()
@functools.singledispatch
def show(x): return 0
@show.register
def _(x: int): return 1
@contextlib.contextmanager
def opened(): yield
@functools.cache
async def fetch(a, /, b=1, *c, d, **e):
    async with a as f:
        return [await g async for g in f if (h := g) and h]
first, second = (lambda: 1), (lambda x=2: x)
def f(x, width=3):
    text = f"{x!r:>{width}} {x=} {{}}" "tail" f"{x:{width}.{width}f}{x:}" f"{'é'}\n" f"" f"{x:é>3}"
    try:
        match x:
            case [1, *rest] | {"a": Pair(a=1), **rest} if rest: pass
            case None: del x
    except* ValueError as error:
        raise TypeError from error
    used = (WORDS, DATA, PATTERN, Kind.A, Shape, Row, MODEL, show, opened, fetch, second, ORDER)
    return text[1:2, ...], b"\0", -1j, 10**30, 1e-7, {**x, 1: 2}, os.sep, used
"""
PROJECTS = {
    "module": ({"a.py": VARIED + "ORDER = ORDERED"}, "03d694e5bfbba7d5913e13bf034d25fd", None),
    "script": (
        {"pipeline.py": VARIED + "ORDER = sorted(ORDERED)"},
        "48f3f03b9b4c6414cf250bb1b3840a12",
        "7b18c015a4ec049c5903468bac30f803",
    ),
}
PRINT = """
import pathlib, teamster.fingerprint
print(teamster.fingerprint.Fingerprinter(pathlib.Path(__file__).parent).of(f).digest.hex())
"""


@pytest.mark.parametrize("kind", PROJECTS)
def test_fingerprints_are_the_same_in_every_python_and_every_release(kind):
    files, pinned, released = PROJECTS[kind]  # release 0.1.0 missed the types of the fields in a script
    if not released or sys.version_info < (3, 14):  # since then, that release's digest holds bytecode
        assert fingerprint("released", files, as_released=True).digest.hex() == (released or pinned)
    assert fingerprint("one", files).digest.hex() == pinned
    for seed in "12":
        for name, text in files.items():
            write(f"{seed}/{name}", text)
        write(f"{seed}/pipeline.py", files.get("pipeline.py", "from a import f") + PRINT)
        done = python(f"{seed}/pipeline.py", env={"PYTHONHASHSEED": seed, "PYTHONPATH": str(ROOT / "src")})
        assert done.stdout.strip() == pinned


def test_parts_name_what_changed():
    def parts(threshold, body, k):
        files = {
            "pipeline.py": f"import functools, a\ndef run(k): return a.C().go(k)\nf = functools.partial(run, k={k})",
            "a.py": f"LIMIT = {threshold}\nclass C:\n def go(self, k): return {body}\n def other(self): return 0",
        }
        return fingerprint(f"v{threshold}{len(body)}{k}", files).parts

    before = parts(1, "LIMIT", 1)
    assert set(before) == {"run", "run(k)", "a.LIMIT", "a.C", "a.C.go", "a.C.other"}
    edits = {"a.LIMIT": parts(2, "LIMIT", 1), "a.C.go": parts(1, "-LIMIT", 1), "run(k)": parts(1, "LIMIT", 2)}
    for name, after in edits.items():
        assert [part for part in before if before[part] != after[part]] == [name]


@pytest.mark.parametrize("file", ["a.py", "pipeline.py"])
def test_files_are_found_wherever_code_holds_them(file):
    source = """
        import functools, teamster as tm
        GLOBAL, UNUSED = {"a": [tm.File("global")]}, tm.File("unused")
        class C:
            FILE = tm.File("attribute")
        def make(file): return lambda: file
        closure = make(tm.File("closure"))
        def g(bound, default=tm.File("default")): return GLOBAL, closure, C
        f = functools.partial(g, tm.File("partial"))"""
    names = ["attribute", "closure", "default", "global", "partial"]
    assert fingerprint(".", {file: source}).files == [tm.File(name) for name in names]


@pytest.mark.parametrize(
    ("source", "sentence"),
    [
        ("import numpy as np\ndef f(): return np.ones(1)", "Installed packages are not followed: numpy."),
        ("def f():\n import pandas.io\n pandas.io.go()", "Installed packages are not followed: pandas."),
        ("def f():\n import absent\n absent.go()", "The module absent was not found"),
        ("def f(x): return eval(x)", "f uses eval"),
        ("from importlib import import_module as m\ndef f(x): return m(x)", "import_module"),
        ("import os\ndef f(): return os.environ['A']", "f uses environment variables"),
        ("import teamster as tm\ndef f(): tm.shell('./a.sh')", "f runs other programs"),
        ("G = [(x for x in 'a')]\ndef f(): return G", "G[0] is a generator"),
        ("def f(cls): return cls.__subclasses__()", "f uses __subclasses__"),
        ("exec('def f(): return 1')", "f has no source file"),
    ],
)
@pytest.mark.parametrize("file", ["a.py", "pipeline.py"])
def test_what_is_not_followed_is_said(file, source, sentence):
    assert sentence in "\n".join(fingerprint(".", {file: source}).untracked)


@pytest.mark.parametrize(
    ("files", "sentence"),
    [
        ({"a.py": "import time\nT = time.time()\ndef f(): return T"}, "a.T differs from run to run (time.time)"),
        ({"a.py": "K = 1\ndef f(): return K", "pipeline.py": "import a\na.K = 2\nf = a.f"}, "a.K was changed after"),
        ({"a.py": "def f():\n import b\n b.g()", "b.py": "def g(:"}, "The module b cannot be read (SyntaxError)"),
    ],
)
def test_doubts_about_a_module_are_said(files, sentence):
    assert sentence in "\n".join(fingerprint(".", files).untracked)


@pytest.mark.parametrize("index", range(5))
def test_each_lambda_on_a_line_is_told_from_the_others(index):
    bodies = ["1", "1.0", "2 * 3", "lambda: 1", "len(__name__)"]
    together = f"f = [{', '.join(f'lambda: {body}' for body in bodies)}][{index}]"
    found = fingerprint("one", {"pipeline.py": together})
    assert found == fingerprint("two", {"pipeline.py": f"f = lambda: {bodies[index]}"})
    assert found.untracked == []


def test_plain_code_leaves_nothing_unsaid():
    assert fingerprint(".", {"a.py": "import math\nK = 2\ndef f(x): return math.sqrt(len(x)) * K"}).untracked == []


@pytest.mark.parametrize(("variable", "matters"), [("ALPHA", True), ("SLURM_CPUS_PER_TASK", False)])
@pytest.mark.parametrize("caller", ["from b import K\ndef f(): return K", "def f():\n import b\n return b.K"])
def test_the_environment_on_import_counts_unless_it_is_the_batch_system(monkeypatch, caller, variable, matters):
    digests = set()
    for value in "12":
        monkeypatch.setenv(variable, value)
        files = {"a.py": caller, "b.py": f"import os\nK = int(os.environ.get({variable!r}, 1))"}
        digests.add(fingerprint(value, files).digest)
    assert len(digests) == 1 + matters


@pytest.mark.parametrize("file", ["a.py", "pipeline.py"])
def test_of_a_copy_of_the_environment_only_the_changes_count(monkeypatch, file):
    def made(session, threads):
        monkeypatch.setenv("SESSION", session)
        source = f"import os\nENV = dict(os.environ, THREADS='{threads}')\ndef f(): return ENV"
        return fingerprint(f"{session}{threads}", {file: source}).digest

    assert made("a", 1) == made("b", 1) != made("b", 2)


def test_a_module_imported_inside_a_function_is_read_not_run():
    files = {
        "a.py": "def f():\n import b\n return b.K, b.STEPS",
        "b.py": """
            raise SystemExit
            def save(): open('out.txt', 'w')
            STEPS = [save]
            K = open('k.txt').read()""",
        "k.txt": "",
        "out.txt": "",
    }
    found = fingerprint(".", files)
    assert found.files == [tm.File(Path("k.txt").absolute())]
    assert found.expectations.unproven == {"b"}


def test_an_installed_package_is_followed_only_if_tracked():
    def digests(**options):
        found = set()
        for k in "12":
            files = {
                "pipeline.py": "import sys, os\nsys.path.append(os.path.abspath('site-packages'))\nfrom lib import f",
                "site-packages/lib/__init__.py": "from ._inner import K\ndef f(): return K",
                "site-packages/lib/_inner.py": f"K = {k}",
            }
            found.add(fingerprint(k, files, **options).digest)
        return found

    assert len(digests()) == 1
    assert len(digests(track=["lib"])) == 2


def test_a_library_counts_the_same_where_it_is_not_installed():
    files = {
        "pipeline.py": "import sys\nsys.path.append(sys.path[0] + '/site-packages')\ndef f():\n import lib\n lib.a.go()"
    }
    assert fingerprint("one", files).digest == fingerprint("two", files | {"site-packages/lib.py": ""}).digest


def test_tracking_what_is_not_installed_is_refused():
    with pytest.raises(tm.ConfigError, match="Cannot track 'scikit-learn'"):
        Fingerprinter(Path.cwd(), ["scikit-learn"])


def digest(code):
    return Fingerprinter(Path.cwd()).of(code).digest


def test_an_edit_counts_only_once_it_is_loaded():
    with loaded(".", {"pipeline.py": "import a\ndef f(): return a.g()", "a.py": "def g(): return 1"}) as script:
        before, old = digest(script.f), script.a.g
        write("a.py", "def g(): return 20")
        write("pipeline.py", "import a\ndef f(): return -a.g()")
        assert digest(script.f) == before
        importlib.reload(script.a)
        assert digest(script.f) != before
        assert digest(old) != digest(script.a.g)
        assert "a.g has no source" in Fingerprinter(Path.cwd()).of(old).untracked[0]


def test_notebook_cells_count_by_their_source_not_their_number(monkeypatch):
    def run(*cells, start):
        variables = {"__name__": "__main__"}
        for number, cell in enumerate(cells, start):
            name = f"<ipython-input-{number}-abc>"
            monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
            exec(compile(cell, name, "exec"), variables)
        return Fingerprinter(Path.cwd()).of(variables["f"])

    cells = ["def g(): return 1", "def f(): return g()"]
    first = run(*cells, start=1)
    assert first.untracked == []
    assert (
        first == run("# again\n" + cells[1], cells[0], start=5) == fingerprint(".", {"pipeline.py": "\n".join(cells)})
    )
    assert run(*cells, "def g(): return 2", start=9).digest != first.digest


@pytest.mark.parametrize(("file", "name"), [("a.py", "a:C"), ("pipeline.py", "__main__:C")])
def test_a_class_in_a_result_is_found_by_its_name(file, name):
    def named(folder, method, other):
        source = f"class C:\n def m(self): return {method}\ndef f(): return C()\ndef g(): return {other}"
        with loaded(folder, {file: source}) as script:
            fingerprinter = Fingerprinter(Path.cwd())
            fingerprinter.of(script.f)
            return fingerprinter.named(name).digest

    assert named("one", 1, 1) == named("two", 1, 2) != named("three", 2, 1)


def test_a_class_in_a_result_counts_with_what_its_module_read():
    def named(k):
        files = {"a.py": "K = open('k' + '.txt').read()\nclass f:\n def m(self): return K", "k.txt": k}
        with loaded(k, files) as script:
            fingerprinter = Fingerprinter(Path.cwd())
            fingerprinter.of(script.f)
            return fingerprinter.named("a:f").digest

    assert named("1") != named("2")


def test_a_fingerprint_does_not_depend_on_those_made_before_it():
    source = """
        def pair():
            def even(n): return n == 0 or odd(n - 1)
            def odd(n): return n != 0 and even(n - 1)
            return even, odd
        f, g = pair()"""
    with loaded(".", {"pipeline.py": source}) as script:
        fingerprinter = Fingerprinter(Path.cwd())
        fingerprinter.of(script.g)
        assert fingerprinter.of(script.f).digest == digest(script.f)


def test_targets_that_share_code_and_data_have_them_read_once(monkeypatch):
    source = """
        import functools, a
        class Data:
            reads = []
            def __getstate__(self): self.reads.append(1)
        data = Data()
        def make(k, data): return lambda: a.g(k, data)
        functions = [each for k in range(500) for each in (make(k, data), functools.partial(a.g, k, data))]"""
    with loaded(".", {"pipeline.py": source, "a.py": "def g(k, data): return k"}) as script:
        readers = []
        original = syntax._Reader.read
        monkeypatch.setattr(syntax._Reader, "read", lambda *given: readers.append(1) or original(*given))
        fingerprinter = Fingerprinter(Path.cwd())
        assert len({fingerprinter.of(function).digest for function in script.functions}) == 1000
        assert len(script.Data.reads) == 1
        assert len(readers) < 10


def test_long_formulas_and_long_chains_of_calls_are_followed():
    limit = sys.getrecursionlimit()
    chain = "".join(f"def g{n}(): return g{n + 1}()\n" for n in range(1500))
    source = f"def f(x): return g0(){' + x' * 900}\n{chain}"
    assert "a.g1499" in fingerprint(".", {"a.py": source}).parts
    assert sys.getrecursionlimit() == limit
