"""What a value that a module computes on import can depend on, judged by what its statements call."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from teamster.fingerprint.lookup import External, Lookup, Symbol
from teamster.fingerprint.modules import Statement
from teamster.fingerprint.scopes import Definition, Function
from teamster.fingerprint.syntax import Reading, Use

# These give the same result wherever and whenever they run.
_PURE = re.compile(
    r"builtins\.(?!open|input|eval|exec|__import__).*"
    r"|(abc|collections|copy|dataclasses|decimal|enum|fractions|functools|itertools|logging|math|operator|re|string"
    r"|textwrap|threading|types|typing|warnings|weakref)(\..*)?"
    r"|pathlib\.Path|os\.path\.(join|dirname|abspath|basename)"
    r"|numpy\.(array|asarray|arange|linspace|logspace|zeros|ones|full|eye|pi|e|inf|nan|sqrt|exp|log|u?int\d*|float\d*)"
)
# These differ from process to process or from machine to machine. A slot has its own, whatever the driver's are.
_VOLATILE = re.compile(
    r"time\.(time|monotonic|perf_counter|process_time)(_ns)?|time\.(strftime|ctime|asctime)"
    r"|(datetime\.(datetime|date)|pandas\.Timestamp)\.(now|utcnow|today)"
    r"|os\.(getpid|getppid|getuid|getlogin|uname|urandom|cpu_count|process_cpu_count|sched_getaffinity)"
    r"|multiprocessing\.cpu_count|socket\.(gethostname|getfqdn)|getpass\.getuser|uuid\.uuid[14]|builtins\.(id|hash)"
    r"|sys\.(argv|executable|prefix|version|version_info|hexversion)(\..*)?|(tempfile|secrets|platform|psutil)\..*"
    r"|torch\.cuda\.(is_available|device_count)"
    r"|(numpy\.)?random\.(?!default_rng|Random|seed|Generator|SeedSequence|PCG|MT|Philox|SFC).*"
)
_VOLATILE_WITHOUT_ARGUMENTS = re.compile(r"time\.(localtime|gmtime)|(numpy\.)?random\.[A-Zd].*")
_VOLATILE_VARIABLE = re.compile(r"(SLURM|PBS|SGE|LSB|_CONDOR)_[A-Z_]+|JOB_ID|NSLOTS|HOSTNAME|TMPDIR|PYTHONHASHSEED")
_ENVIRONMENT = re.compile(r"os\.(environ|getenv)\b.*")


@dataclass
class Origins:
    calls: set[str] = field(default_factory=set)  # dotted names outside the project
    texts: set[str] = field(default_factory=set)  # in the code that is seen to run
    volatile: set[str] = field(default_factory=set)
    reads_files: bool = False
    makes_sets: bool = False

    @property
    def self_contained(self) -> bool:
        """Whether the source alone decides the value."""
        return not self.reads_files and all(_PURE.fullmatch(call) for call in self.calls)

    @property
    def reads_outside(self) -> bool:
        return self.reads_files or bool(self.variables)

    @property
    def variables(self) -> list[str]:
        """What may be the names of environment variables that it reads, save those of the batch system."""
        return sorted(self.texts - self.volatile) if any(map(is_environment, self.calls)) else []


def is_environment(dotted: str) -> bool:
    return _ENVIRONMENT.fullmatch(dotted) is not None


def origins_of(statements: Iterable[Statement], lookup: Lookup) -> Origins:
    """Follow statements through the variables that they use and the code that they call.

    A function that looks at the clock only to log how long it took does not make its result volatile: what it returns
    is what counts.
    """
    origins = Origins()
    waiting = [(statement, statement.eager, True) for statement in statements]
    seen = set()
    while waiting:
        statement, reading, flows = waiting.pop()
        origins.texts |= reading.texts
        origins.makes_sets |= reading.makes_sets
        origins.reads_files |= reading.reads_files
        for use in reading.uses:
            counts = flows and (not use.deferred or use.returned)
            for place in lookup.places(statement.module, use):
                if not isinstance(place, Symbol):
                    _note(origins, place.dotted if isinstance(place, External) else place.name, use, reading, counts)
                elif (key := (place, use.arguments is None, counts)) not in seen:
                    seen.add(key)
                    waiting += [(each, each.reading, counts) for each in _run_by(place, use, origins)]
    return origins


def _run_by(symbol: Symbol, use: Use, origins: Origins) -> Iterator[Statement]:
    """The statements that one use of a name certainly draws on."""
    for statement in symbol.module.definers(symbol.name):
        if isinstance(statement.node, Definition) and symbol.name not in statement.binds:
            continue  # it only registers itself there
        if isinstance(statement.node, ast.ClassDef):
            wanted = {"__init__", "__post_init__", "__new__", *symbol.rest[:1]}
            members = list(statement.members())
            if use.arguments is not None and (statement.node.bases or any(m.reading.reads_files for m in members)):
                origins.calls.add(symbol.name)  # a base or another method may be called in turn
            yield from (each for each in members if wanted & each.binds.keys() or not isinstance(each.node, Function))
        elif isinstance(statement.node, Function) and use.arguments is None:
            origins.calls.add(symbol.name)  # whatever it is passed to may call it
        else:
            yield statement


def _note(origins: Origins, dotted: str, use: Use, reading: Reading, counts: bool) -> None:
    origins.calls.add(dotted)
    if counts and is_environment(dotted):
        origins.volatile.update(filter(_VOLATILE_VARIABLE.fullmatch, reading.texts))
    if counts and use.arguments == 0 and _VOLATILE_WITHOUT_ARGUMENTS.fullmatch(dotted):
        origins.volatile.add(dotted)
    if counts and _VOLATILE.fullmatch(dotted) and (use.arguments is not None or dotted.startswith("sys.")):
        origins.volatile.add(dotted)
