"""Edits that must change a fingerprint. `before_and_after` explains how a case is written."""

import pytest

from support.fingerprints import before_and_after, cases

pytestmark = pytest.mark.quick

DATACLASS = "import dataclasses\n@dataclasses.dataclass\nclass C:\n a: int = 0\n"
# One file each, tried as the pipeline file and as a module that it imports.
MATTER_ANYWHERE = {
    "operator": "def f(x): return x «+|-» 1",
    "int to float": "def f(): return «1|1.0»",
    "default": "def f(x=«1|2»): return x",
    "keyword-only default": "def f(*, x=«1|2»): return x",
    "default from a constant": "K = «1|2»\ndef f(x=K): return x",
    "parameter kind": "def f(a, «|*, »b): return a",
    "two calls deep": "def h(): return «1|2»\ndef g(): return h()\ndef f(): return g()",
    "mutual recursion": "def g(n): return f(n - «1|2»)\ndef f(n): return n and g(n)",
    "constant": "K = «1|2»\ndef f(): return K",
    "derived constant": "A = «1|2»\nK = A * 2\ndef f(): return K",
    "order of a dict": "K = «{'a': 1, 'b': 2}|{'b': 2, 'a': 1}»\ndef f(): return list(K)",
    "entry of a dict": "K = {'a': {'b': «1|2»}}\ndef f(): return K['a']['b']",
    "field of a dataclass": f"{DATACLASS}S = C(a=«1|2»)\ndef f(): return S.a",
    "field set later": f"{DATACLASS}S = C(a=1)\nS.a = «1|2»\ndef f(): return S.a",
    "default of a field": f"{DATACLASS} b: int = «1|2»\nS = C(a=1)\ndef f(): return S.b",
    "entry set later": "K = {'a': 0}\nK['a'] = «1|2»\ndef f(): return K['a']",
    "entry through get": "K = {'a': «1|2»}\ndef f(): return K.get('a')",
    "list filled in a loop": "K = []\nfor i in range(«2|3»): K.append(i)\ndef f(): return K",
    "list filled through an alias": "K = []\nL = K\nL.append(«1|2»)\ndef f(): return K",
    "constant in a comprehension": "x = [«1|2»]\ndef f(): return [x for x in x]",
    "constant in an f-string": "W = «1|2»\ndef f(x): return f'{x:{W}}'",
    "constant in a nested class": "K = «1|2»\ndef f():\n class C:\n  K = K\n return C.K",
    "constant hidden from a method": "K = «1|2»\nclass C:\n K = 0\n def m(self): return K\ndef f(): return C().m()",
    "global declared": "N = «1|2»\ndef f():\n global N\n N += 1\n return N",
    "branch taken": "FAST = «True|False»\nif FAST:\n def g(): return 1\nelse:\n def g(): return 2\nf = lambda: g()",
    "redefinition": "def g(): return 1\nold = g\ndef g(): return 2\nh = «old|g»\ndef f(): return h() + g() + old()",
    "closure value": "def make(k):\n return lambda x: x * k\nf = make(«1|2»)",
    "closure in a constant": "def make(k):\n return lambda x: x * k\ng = make(«1|2»)\ndef f(): return g(1)",
    "closures swapped": "def make(k): return lambda: k\ng, h = map(make, «(1, 2)|(2, 1)»)\ndef f(): return g() - h()",
    "lambdas swapped": "L = [lambda: 1, lambda: 2]\ng, h = «L|L[::-1]»\ndef f(): return g() - h()",
    "second lambda on a line": "g, f = (lambda: 1), (lambda: «2|3»)",
    "inner lambda": "f = (lambda: lambda: «1|2»)()",
    "partial": "from functools import partial\ndef g(a, b): return a\nf = partial(g, b=«1|2»)",
    "function in a partial": "from functools import partial\ndef g(a): return «1|2»\nf = partial(g, 1)",
    "function in a table": "def g(): return «1|2»\nT = {'g': g}\ndef f(name): return T[name]()",
    "decorator": "def d(g):\n return lambda: g() + «1|2»\n@d\ndef f(): return 1",
    "decorator argument": """
        import functools
        def scale(k):
            return lambda g: functools.wraps(g)(lambda: g() * k)
        @scale(«1|2»)
        def f(): return 1""",
    "under a cache": "import functools\n@functools.cache\ndef g(): return «1|2»\ndef f(): return g()",
    "itself cached": "import functools\n@functools.lru_cache(4)\ndef f(): return «1|2»",
    "context manager": "import contextlib\n@contextlib.contextmanager\ndef g(): yield «1|2»\ndef f(): return g()",
    "vectorised": "import numpy\ng = numpy.vectorize(lambda x: «1|2»)\ndef f(): return g(1)",
    "dispatch on a type": """
        import functools
        @functools.singledispatch
        def f(x): return 0
        @f.register
        def _(x: «int|str»): return 1""",
    "dispatched body": """
        import functools
        @functools.singledispatch
        def g(x): return 0
        @g.register
        def _(x: int): return «1|2»
        @g.register
        def _(x: str): return 3
        def f(): return g(1)""",
    "registered function": """
        STEPS = {}
        def step(g):
            STEPS[g.__name__] = g
            return g
        @step
        def one(): return «1|2»
        def f(name): return STEPS[name]()""",
    "registered subclass": """
        class Base:
            kinds = {}
            def __init_subclass__(cls): Base.kinds[cls.__name__] = cls
        class One(Base):
            def run(self): return «1|2»
        def f(name): return Base.kinds[name]().run()""",
    "method": "class C:\n def m(self): return «1|2»\ndef f(): return C().m()",
    "inherited method": "class B:\n def m(self): return «1|2»\nclass C(B): pass\ndef f(): return C().m()",
    "special method": "class C:\n def __len__(self): return «1|2»\ndef f(): return len(C())",
    "property": "class C:\n @property\n def p(self): return «1|2»\ndef f(): return C().p",
    "static to class method": "class C:\n @«static|class»method\n def m(*a): return a\ndef f(): return C.m()",
    "class attribute": "class C:\n K = «1|2»\ndef f(): return C.K",
    "class attribute set later": "class C: pass\nC.K = «1|2»\ndef f(): return C.K",
    "class as the callable": "class f:\n def __init__(self): self.x = «1|2»",
    "bound method's instance": "class C:\n def __init__(s, k): s.k = k\n def m(s): return s.k\nf = C(«1|2»).m",
    "bound method's sibling": "class C:\n def n(s): return «1|2»\n def m(s): return s.n()\nf = C().m",
    "callable instance": "class C:\n def __call__(self): return «1|2»\nf = C()",
    "class from a factory": "def make(k):\n class C:\n  K = k\n return C\nC = make(«1|2»)\ndef f(): return C.K",
    "dataclass default": "import dataclasses\n@dataclasses.dataclass\nclass C:\n k: int = «1|2»\ndef f(): return C()",
    "dataclass fields": "import dataclasses as d\n@d.dataclass\nclass C:\n «a: int; b|b: int; a»: int\nf = C",
    "dataclass factory": """
        from dataclasses import dataclass, field
        @dataclass
        class C:
            k: list = field(default_factory=lambda: [«1|2»])
        def f(): return C()""",
    "struct default": "import msgspec\nclass C(msgspec.Struct):\n k: int = «1|2»\ndef f(): return C()",
    "enum value": "import enum\nclass C(enum.Enum):\n A = «1|2»\ndef f(): return C.A.value",
    "named tuple default": "import typing\nclass C(typing.NamedTuple):\n a: int = «1|2»\ndef f(): return C()",
    "function attribute": "def g(): return g.k\ng.k = «1|2»\ndef f(): return g()",
    "array": "import numpy\nW = numpy.array([1, «2|3»])\ndef f(): return W",
    "pattern": "import re\nP = re.compile('a', «0|re.I»)\ndef f(x): return P.match(x)",
    "seed": "import numpy\nR = numpy.random.default_rng(«1|2»)\ndef f(): return R.random()",
    "library function": "from math import «sin|cos» as g\ndef f(): return g(1)",
    "library": "import «math|cmath» as m\ndef f(): return m.sqrt(1)",
    "library imported inside": "def f():\n import «math|cmath» as m\n return m.sqrt(1)",
    "builtin shadowed": "«|def abs(x): return 0»\ndef f(): return abs(1)",
    "beside a lock": "import threading\nS = {'lock': threading.Lock(), 'k': «1|2»}\ndef f(): return dict(S)",
    "made by exec": "exec('def g(): return «1|2»')\ndef f(): return g()",
    "read from a file": "K = open('k.txt').read()\ndef f(): return K\n# k.txt\n«1|2»",
    "entry read from a file": """
        import json
        with open('k.json') as file: K = json.load(file)
        def f(): return K['a']
        # k.json
        {"a": «1|2»}""",
    "read by a loader that is timed": """
        import time
        def load():
            start = time.time()
            text = open('k' + '.txt').read()
            print(time.time() - start)
            return text
        K = load()
        def f(): return K
        # k.txt
        «1|2»""",
    "read by a class that knows the time": """
        import time
        class Settings:
            def __init__(self): self.k = open('k' + '.txt').read()
            def now(self): return time.time()
        S = Settings()
        def f(): return S.k
        # k.txt
        «1|2»""",
    "filled on import": """
        K = {}
        def load():
            if not K: K.update(a=open('k.txt').read())
        load()
        def f(): return K
        # k.txt
        «1|2»""",
    "default read from a file": "def f(k=open('k.txt').read()): return k\n# k.txt\n«1|2»",
    "class attribute read from a file": "class C:\n K = open('k.txt').read()\ndef f(): return C.K\n# k.txt\n«1|2»",
    "method default read from a file": "class f:\n def m(s, k=open('k.txt').read()): return k\n# k.txt\n«1|2»",
    "decorator that reads a file": """
        import functools
        def scaled(g):
            k = open('k.txt').read()
            return functools.wraps(g)(lambda: g() * k)
        @scaled
        def f(): return 1
        # k.txt
        «1|2»""",
    "class attribute read later": "class C: pass\nC.K = open('k.txt').read()\nf = lambda: C.K\n# k.txt\n«1|2»",
    "class attribute read by a method": """
        class C:
            K = None
            @classmethod
            def load(cls): cls.K = open('k.txt').read()
        C.load()
        def f(): return C.K
        # k.txt
        «1|2»""",
    "class attribute from another": "class C:\n A = «1|2»\n B = A + 1\ndef f(): return C.B",
    "field default read from a file": """
        import typing
        class f(typing.NamedTuple):
            k: str = open('k.txt').read()
        # k.txt
        «1|2»""",
    "branch chosen by a file": """
        if int(open('k.txt').read()):
            def f(): return 1
        else:
            def f(): return 2
        # k.txt
        «0|1»""",
    "entry beside a time stamp": """
        import json, time
        K = json.load(open('k' + '.json'))
        K['time'] = time.time()
        def f(): return K['a']
        # k.json
        {"a": «1|2»}""",
    "file chosen by the machine": """
        import socket
        K = open('k.' + (socket.gethostname() and 'txt')).read()
        def f(): return K
        # k.txt
        «1|2»""",
    "entries changed in a loop": "L = [{}]\nfor d in L: d['a'] = «1|2»\ndef f(): return L",
    "default of getattr": "import b\nD = «1|2»\ndef f(): return getattr(b, 'K', D)\n# b.py\nJ = 1",
    "function called get": "import b\ndef f(): return b.get('a')\n# b.py\ndef get(key): return «1|2»",
    "import into a class": "class f:\n from b import g\n# b.py\ndef g(self): return «1|2»",
    "import into globals": "def g():\n global b\n import b\ndef f(): return g() or b.K\n# b.py\nK = «1|2»",
    "import inside for its effect": "def f():\n import b, c\n b.K\n# b.py\nK = {}\n# c.py\nimport b\nb.K[0] = «1|2»",
    "registry imported inside": """
        def f(name):
            from p import STEPS
            return STEPS[name]()
        # p/__init__.py
        from .b import STEPS
        from . import c
        # p/b.py
        STEPS = {}
        def step(g): STEPS[g.__name__] = g
        # p/c.py
        from .b import step
        @step
        def one(): return «1|2»""",
    "constant shared with resources": "import teamster as tm\nN = «1|2»\n@tm.task(cores=N)\ndef f(): return N",
    "another decorator called task": "def task(cores): return lambda g: lambda: cores\n@task(cores=«1|2»)\ndef f(): 0",
    "attribute of a module": "import b\ndef f(): return b.g()\n# b.py\ndef g(): return «1|2»",
    "constant of a module": "import b\ndef f(): return b.K\n# b.py\nK = «1|2»",
    "imported constant": "from b import K\ndef f(): return K\n# b.py\nK = «1|2»",
    "star import": "from b import *\ndef f(): return g()\n# b.py\ndef g(): return «1|2»",
    "star import that overrides": "K = 0\nfrom b import *\ndef f(): return K\n# b.py\nK = «1|2»",
    "import inside": "def f():\n from b import g\n return g()\n# b.py\nimport absent\ndef g(): return «1|2»",
    "import inside, two deep": "def f():\n import b\n b.g()\n# b.py\nfrom c import K\ng = lambda: K\n# c.py\nK = «1|2»",
    "import by name": "import importlib\ndef f(): return importlib.import_module('b').K\n# b.py\nK = «1|2»",
    "import by a built name": "import importlib\nf = lambda n: importlib.import_module(f'p.{n}')\n# p/b.py\nK = «1|2»",
    "fallback import": """
        try:
            from absent import g
        except ImportError:
            from b import g
        def f(): return g()
        # b.py
        def g(): return «1|2»""",
    "package": """
        import p
        def f(): return p.g()
        # p/__init__.py
        from .g import g
        # p/g.py
        from . import k
        def g(): return k.K
        # p/k.py
        K = «1|2»""",
    "relative import inside": """
        from p.q.b import f
        # p/__init__.py
        # p/q/__init__.py
        # p/q/b.py
        def f():
            from ..k import K
            return K
        # p/k.py
        K = «1|2»""",
    "namespace package": "import p.b\ndef f(): return p.b.K\n# p/b.py\nK = «1|2»",
    "namespace package inside": "def f():\n import p.q.b\n return p.q.b.K\n# p/q/b.py\nK = «1|2»",
    "dynamic getattr": "import b\ndef f(name): return getattr(b, name)()\n# b.py\ndef g(): return «1|2»",
    "module passed on": "import b\ndef g(m): return m.K\ndef f(): return g(b)\n# b.py\nK = «1|2»",
    "module in a table": "import b\nT = [b]\ndef f(): return T[0].K\n# b.py\nK = «1|2»",
    "module's __getattr__": "import b\ndef f(): return b.K\n# b.py\ndef __getattr__(name): return «1|2»",
    "registered from another module": """
        import b, c
        def f(name): return b.STEPS[name]()
        # b.py
        STEPS = {}
        def step(g):
            assert g.__name__ not in STEPS
            STEPS[g.__name__] = g
            return g
        # c.py
        from b import step
        @step
        def one(): return «1|2»""",
    "data registered from another module": """
        import b, c
        def f(name): return b.SIZES[name]
        # b.py
        SIZES = {}
        def declare(name, size):
            assert name not in SIZES
            SIZES[name] = size
        # c.py
        from b import declare
        declare('a', «1|2»)""",
    "member of a collection": "K = [«1|2»]\ndef f(x): return x in K",
    "configured from another module": """
        import b, c
        def f(): return b.get()
        # b.py
        K = 0
        def configure(k):
            global K
            K = k
        def get(): return K
        # c.py
        import b
        b.configure(«1|2»)""",
    "method patched from another module": """
        import b, c
        def f(): return b.C().m()
        # b.py
        class C:
            def m(self): return 0
        # c.py
        import b
        b.C.m = lambda self: «1|2»""",
    "function patched from another module": """
        import b, c
        def f(): return b.g()
        # b.py
        def g(): return 0
        # c.py
        import b
        b.g = lambda: «1|2»""",
    "class attribute set from another module": """
        import b, c
        def f(): return b.C.K
        # b.py
        class C:
            K = 0
        # c.py
        import b
        b.C.K = «1|2»""",
}
PYDANTIC = "import pydantic, typing\nclass B(pydantic.BaseModel):\n k: int = «1|2»\n"
MATTER_ANYWHERE |= {
    "quoted annotation": f"{PYDANTIC}class f(pydantic.BaseModel):\n b: 'B | None' = None",
    "quoted inside a generic": f"{PYDANTIC}import dataclasses as d\n@d.dataclass\nclass f:\n b: dict[str, list['B']]",
    "quoted in an alias": f"{PYDANTIC}Many = list['B']\nclass f(typing.TypedDict):\n b: Many",
    "type of a field": "import dataclasses\n@dataclasses.dataclass\nclass f:\n a: «int|float»",
    "type of a named tuple's field": "import typing\nclass f(typing.NamedTuple):\n a: list[«int|str»]",
    "choices of a field": "import typing as t\nclass f(t.TypedDict):\n a: t.Literal['«a|b»']",
    "note on a field": "import typing as t\nclass f:\n a: t.Annotated[int, «1|2»]",
    "optional keys": "import typing\nclass f(typing.TypedDict, total=«True|False»):\n a: int",
    "private attribute": "import pydantic\nclass f(pydantic.BaseModel):\n _k: int = «1|2»",
    "data under a special name": "class f:\n __units__ = {'a': «1|2»}",
    "flag under a special name": "class f:\n __abstract__ = «True|False»",
    "data between underscores": "class f:\n _order_ = ('a', «1|2»)",
    "library function as a private member": "import math\nclass f:\n _g = staticmethod(math.«sin|cos»)",
    "entry of a parser": """
        import configparser
        P = configparser.ConfigParser()
        P.read('k.ini')
        def f(): return P
        # k.ini
        [a]
        k = «1|2»""",
}
MATTER_IN_A_MODULE = {
    "quoted hint under a validator": f"{PYDANTIC}@pydantic.validate_call\ndef f(b: 'B'): return b.k",
    "display option": "import pandas\npandas.options.display.precision = «1|2»\ndef f(table): return str(table)",
    "option set by a call": "import b\ndef f(a): return a / 0\n# b.py\nimport numpy\nnumpy.seterr(over=«'warn'|None»)",
    "warnings as errors": "import warnings\nwarnings.filterwarnings('«ignore|error»', 'none such')\ndef f(g): g()",
    "library setting": "import random\nrandom.seed(«1|2»)\ndef f(): return random.random()",
    "setting in another module": """
        import numpy, b
        def f(): return numpy.random.rand()
        # b.py
        from numpy.random import seed
        def prepare(): seed(«1|2»)
        prepare()""",
    "constant in a query": "K = «1|2»\ndef f(table): return table.query('a > @K')",
    "function in a formula": "def scale(x): return «1|2»\ndef f(ols, table): return ols('y ~ scale(x)', table)",
    "member of a set that was read": "K = list(set(open('k.txt').read()))\ndef f(): return K\n# k.txt\na«b|c»",
    "initializer": "T = None\ndef start():\n global T\n T = «1|2»\ndef f(): return T",
    "its own module": "import sys\ndef g(): return «1|2»\ndef f(name): return getattr(sys.modules[__name__], name)",
    "globals()": "def g(): return «1|2»\ndef f(name): return globals()[name]()",
    "definition of a volatile value": "import time\nT = time.time() + «1|2»\ndef f(): return T",
}
# Ways to make `K` in a module that only a function imports, so that there is no live value to go by.
MATTER_UNSEEN = {
    "derived field": f"{DATACLASS} b: int = 0\n def __post_init__(s): s.a = s.b\nS = C(a=1, b=«1|2»)\nK = S.a",
    "field changed by a function": f"{DATACLASS}S = C(a=1)\ndef g(s): s.a = «1|2»\ng(S)\nK = S.a",
    "changed in a loop": "K = [{}]\nfor d in K: d['a'] = «1|2»",
    "changed through an alias": "K = {'m': {}}\nm = K['m']\nm['a'] = «1|2»",
    "changed by a function": "def fill(d): d['a'] = «1|2»\nK = {}\nn = fill(d=K)",
    "changed by its method": "class C:\n def fit(s, x): s.x = x\nK = C()\n_ = K.fit(«1|2»)",
    "changed in a comprehension": "K = []\n[K.append(i) for i in range(«1|2»)]",
    "changed by a decorator": "def into(t): return t.append\nK = []\n@into(K)\ndef g(): return «1|2»",
    "changed by a subclass": "class K:\n def __init_subclass__(c): K.last = c\nclass S(K):\n x = «1|2»",
    "set through globals()": "globals()['K'] = «1|2»",
}


@pytest.mark.parametrize(("file", "text"), cases(MATTER_ANYWHERE, MATTER_IN_A_MODULE, {}, MATTER_UNSEEN))
def test_an_edit_that_matters_changes_the_fingerprint_and_a_part(file, text):
    before, after = before_and_after(file, text)
    assert before.digest != after.digest
    assert before.parts != after.parts
