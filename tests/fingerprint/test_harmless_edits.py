"""Edits that must not change a fingerprint. `before_and_after` explains how a case is written."""

import pytest

from support.fingerprints import before_and_after, cases

pytestmark = pytest.mark.quick

# Tried as the pipeline file and as a module that it imports.
HARMLESS_ANYWHERE = {
    "comments and lines": "«|# note\n\n\n»def f(x):«|  # why»\n return «x+1|(x  +  1)»",
    "docstrings": "«|'module'»\nclass C:\n «pass|'class'»\ndef f():\n «|'function'»\n return C",
    "spelling of literals": "def f(): return «'a', 1000, 0.1, 'bc', f'd'|\"a\", 1_000, 1e-1, 'b' 'c', u'd'»",
    "type hints": "def f(x«|: int»)«| -> int»:\n y«|: int» = x\n return y",
    "class named only in a hint": "class C:\n K = «1|2»\ndef f(x: C): return x",
    "order of definitions": "«def g(): return 1|»\ndef f(): return g()\n«|def g(): return 1»",
    "order of methods": "class f:\n «def a(s): 1|»\n def b(s): return 2\n «|def a(s): 1»",
    "order of imports": "def f():\n «import os, re|import re; import os»\n return os.sep, re.I",
    "order of a set": "K = «{'a', 'b'}|{'b', 'a'}»\ndef f(): return K",
    "unreached function": "def g(): return «1|2»\ndef f(): return 0",
    "unreached constant": "A, B = 1, 1\nK = «1|2»\ndef f(): return A",
    "new import": "import math«|, os»\ndef f(): return math.pi",
    "global with a local's name": "x = «1|2»\ndef f(x): return x, [x for x in x], lambda x: x",
    "global with an attribute's name": "real = «1|2»\ndef f(x): return x.real",
    "other lambda on the line": "g, f, h = (lambda: «1|2»), (lambda: 3), (lambda: «4|5»)",
    "other entry of a dict": "K = {'a': 1, 'b': «1|2»}\ndef f(): return K['a']",
    "other entry, through get": "K = {'a': 1, 'b': «1|2»}\ndef f(): return K.get('a')",
    "other entry set later": "K = {'a': 1}\nK['b'] = «1|2»\ndef f(): return K['a']",
    "other setting in a class": "class C:\n A = 1\n B = «1|2»\ndef f(): return C.A",
    "other field of a dataclass": """
        from dataclasses import dataclass
        @dataclass(frozen=True)
        class C:
            "Settings."
            a: int
            b: int = 0
            c: int = -1
            d: int = «1|2»
        S = C(a=1, b=«1|2»)
        def f(): return S.a, S.c""",
    "other entry of a namespace": "import types\nS = types.SimpleNamespace(a=1, b=«1|2»)\ndef f(): return S.a",
    "other constant of a pair": "A, B = 1, «2|3»\ndef f(): return A",
    "other block with the same variable": """
        with open('k.txt') as file: A = file.read()
        with open('k.txt') as file: B = file.read(«1|2»)
        def f(): return A
        # k.txt""",
    "making a folder": "import pathlib\nOUT = pathlib.Path('out')\n«|OUT.mkdir()»\ndef f(): return OUT",
    "project path in a command": "import os\nRUN = f'sort {os.path.dirname(__file__)}/a'\ndef f(): return RUN",
    "other entry of a file": """
        import json
        K = json.load(open('k.json'))
        def f(): return K['a']
        # k.json
        {"a": 1, "b": «1|2»}""",
    "layout of a file": "import json\nK = json.load(open('k.json'))\nf = lambda: K\n# k.json\n«[1,2]|[1, 2]»",
    "main block": "K = 1\ndef f(): return K\nif __name__ == '__main__':\n print(K, «1|2»)",
    "printing": "K = 1\n«|print(K)»\ndef f(): return K",
    "resources": "import teamster as tm\n@tm.task(cores=«1|2»)\ndef f(): return 1",
    "resources added": "«|import teamster»\n«|@teamster.task(memory='1GB')»\ndef f(): return 1",
    "resources on a callee": "from teamster import task as t\n«|@t(gpus=1)»\ndef g(): return 1\ndef f(): return g()",
    "constant in resources": "import teamster as tm\nN = «1|2»\n@tm.task(cores=N)\ndef f(): return 1",
    "resources in an alias": "import teamster as tm\ngpu = tm.task(gpus=«1|2»)\n«|@gpu»\ndef f(): return 1",
    "resources in a partial": """
        import functools, teamster
        big = functools.partial(teamster.task, memory='«1|2»GB')
        @big(cores=«1|2»)
        def f(): return 1""",
    "resources from a module": "import b\n«|@b.gpu»\ndef f(): 1\n# b.py\nfrom teamster import task\ngpu = task(gpus=1)",
    "resources by a call": "import teamster as tm\ndef f(): return 1\n«|f = tm.task(cores=2)(f)»",
    "resources on a class": "import teamster as tm\n«|@tm.task(cores=2)»\nclass f:\n def __init__(s): s.x = 1",
    "resources on a cache": "import teamster as t, functools\n«|@t.task(cores=2)»\n@functools.cache\ndef f(): 1",
    "resources on a closure": """
        def make():
            import teamster as tm
            @tm.task(cores=«1|2»)
            def g(): return 1
            return g
        g = make()
        f = g""",
    "project paths": """
        import os, pathlib
        HERE = pathlib.Path(__file__).parent
        DATA = os.path.join(os.path.dirname(os.path.abspath(__file__)), 'data')
        def f(): return HERE, DATA, __file__""",
    "logger": "import logging\nlog = logging.getLogger(__name__)\ndef f(): log.info('x')",
    "lock": "import threading\nL = threading.Lock()\ndef f():\n with L: return 1",
    "sibling in a registry": """
        STEPS = []
        def step(g):
            STEPS.append(g)
            return g
        @step
        def g(): return «1|2»
        @step
        def f(): return 0""",
    "other function of a module": "import b\ndef f(): return b.g()\n# b.py\ndef g(): return 1\ndef h(): return «1|2»",
    "fixed getattr": "import b\nf = lambda: getattr(b, 'g')()\n# b.py\ndef g(): return 1\ndef h(): return «1|2»",
    "other function, imported inside": "def f():\n import b\n b.g()\n# b.py\ndef g(): return 1\ndef h(): return «1|2»",
    "a module is loaded or not": "«|import b»\ndef f():\n from b import K\n return K\n# b.py\nK = [1]",
    "imported another way": "from «b|c» import g\ndef f(): return g()\n# b.py\ndef g(): 1\n# c.py\nfrom b import g",
    "settings of another library": "import math, random\nrandom.seed(«1|2»)\ndef f(): return math.pi",
}
# A slot makes these again on import, so what became of them in the driver does not count.
HARMLESS_IN_A_MODULE = {
    "silenced warnings": "import warnings\n«|warnings.filterwarnings('ignore', 'none such')»\ndef f(g): return g()",
    "choice that is also a name": "import typing\ndef g(): return «1|2»\nclass f:\n a: typing.Literal['g']",
    "time stamp beside settings": """
        import json, os, time
        K = {'at': time.time_ns(), **json.load(open('k' + '.json')), **{k: 1 for k in os.environ if k == 'PATH'}}
        def f(): return K
        # k.json
        {"a": 1}""",
    "time stamp": "import time, os\nT = time.time()\nNAME = f'{T}-{os.getpid()}'\ndef f(): return NAME",
    "order of a set that was read": """
        K = list(set(map(int, open('k.txt').read().split())))
        def f(): return K
        # k.txt
        «0 8|8 0»""",
    "time from a function": "import time\ndef now(): return time.time_ns()\nT = now()\ndef f(): return T",
    "time as a default": "import time\ndef f(t=time.time_ns()): return t",
    "unseeded generator": "import numpy\nR = numpy.random.default_rng()\nW = R.random(3)\ndef f(): return R, W",
    "generator that was drawn from": """
        import random
        R = random.Random(1)
        def f(): return R.random()
        # pipeline.py
        from a import f
        «|f()»""",
    "filled cache": """
        CACHE = {}
        def f(x):
            if x not in CACHE: CACHE[x] = x * 2
            return CACHE[x]
        # pipeline.py
        from a import f
        «|f(1)»""",
    "lazy global": """
        _model = None
        def f():
            global _model
            if _model is None: _model = [1]
            return _model
        # pipeline.py
        from a import f
        «|f()»""",
    "list of calls": "CALLS = []\ndef f(): CALLS.append(1)\n# pipeline.py\nfrom a import f\n«|f()»",
    "cache in a default": "def f(x, seen={}): return seen.setdefault(x, x)\n# pipeline.py\nfrom a import f\n«|f(1)»",
    "cache in a decorator": """
        import functools
        def remember(g):
            known = {}
            return functools.wraps(g)(lambda x: known.setdefault(x, g(x)))
        @remember
        def f(x): return x
        # pipeline.py
        from a import f
        «|f(1)»""",
    "counter in a class": """
        class f:
            made = 0
            seen = []
            def __init__(self):
                f.made += 1
                self.seen.append(1)
        # pipeline.py
        from a import f
        «|f()»""",
    "cached property": """
        import functools
        class C:
            @functools.cached_property
            def p(self): return 1
        S = C()
        def f(): return S.p
        # pipeline.py
        from a import f
        «|f()»""",
}
HARMLESS_IN_A_SCRIPT = {
    "another turn of a loop": "for k in «[1]|[1, 2]»:\n g = lambda k=k: k\n if k == 1: f = g",
    "another option": "import argparse\nargs = argparse.Namespace(a=1, b=«1|2»)\ndef f(): return args.a",
    "how a value is worked out": "K = «2 * 3|6»\ndef f(): return K",
    "another closure": "def make(k): return lambda: k\n«|g = make(2)»\nf = make(1)",
}
# Ways to make `K` in a module that only a function imports.
HARMLESS_UNSEEN = {
    "read by another constant": "K = {'a': 1}\nJ = K.get('a') * «1|2»",
    "printed": "K = [1]\nprint(K, «1|2»)",
    "default of another function": "K = [1]\ndef g(k=K): return «1|2»",
}


@pytest.mark.parametrize(
    ("file", "text"), cases(HARMLESS_ANYWHERE, HARMLESS_IN_A_MODULE, HARMLESS_IN_A_SCRIPT, HARMLESS_UNSEEN)
)
def test_a_harmless_edit_changes_nothing(file, text):
    before, after = before_and_after(file, text)
    assert before.parts == after.parts
    assert before.digest == after.digest
