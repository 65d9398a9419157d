"""What a value that a module computes on import can depend on, judged by what its statements call."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from teamster.fingerprint.lookup import External, Lookup, Symbol
from teamster.fingerprint.modules import Module, Statement
from teamster.fingerprint.scopes import Definition, Function, chain_of
from teamster.fingerprint.syntax import Reading, Use
from teamster.values.names import is_standard
from teamster.values.variables import belongs_to_the_job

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
    r"|timeit\.default_timer|(datetime\.(datetime|date)|pandas\.Timestamp)\.(now|utcnow|today)"
    r"|os\.(getpid|getppid|getuid|getlogin|uname|urandom|cpu_count|process_cpu_count|sched_getaffinity)"
    r"|multiprocessing\.cpu_count|socket\.(gethostname|getfqdn)|getpass\.getuser|uuid\.uuid[14]|builtins\.(id|hash)"
    r"|sys\.(argv|executable|prefix|version|version_info|hexversion)(\..*)?|(tempfile|secrets|platform|psutil)\..*"
    r"|torch\.cuda\.(is_available|device_count)"
    r"|(numpy\.)?random\.(?!default_rng|Random|seed|Generator|SeedSequence|PCG|MT|Philox|SFC).*"
)
_VOLATILE_WITHOUT_ARGUMENTS = re.compile(r"time\.(localtime|gmtime)|(numpy\.)?random\.[A-Zd].*")
_VOLATILE_VARIABLE = re.compile(r"(SLURM|PBS|SGE|LSB|_CONDOR)_[A-Z_]+|JOB_ID|NSLOTS|HOSTNAME|TMPDIR|PYTHONHASHSEED")
# These are steady on one machine, so the driver's value counts. A node may rightly come to another.
_BY_NODE = re.compile(
    r".*\.\w*(cpu_count|num_threads|devices?|device_\w+|is_available|isatty)|(mpi4py|socket|resource|ctypes)\..*"
    r"|shutil\.(which|disk_usage|get_terminal_size)|os\.(sysconf|get_terminal_size|getloadavg)|sys\.(path|platform)"
    r"|threading\.(get_ident|get_native_id|current_thread).*|multiprocessing\.current_process.*|teamster\.context.*"
    # Processors round these differently.
    r"|(numpy|math|torch|jax\.numpy)\.(exp\w*|log\w*|geomspace|(arc|a)?(sin|cos|tan)[h2]?|power|dot|matmul|polyfit)"
    r"|(numpy|torch)\.(linalg|fft)\..*|scipy\..*"
)
# Unless a function returns one of these outright, it is not known whether its result holds it.
_OF_THE_MOMENT = re.compile(
    r"time\.(strftime|ctime|asctime|localtime|gmtime)|(datetime|pandas|arrow|pendulum)\.(.*\.)?(now|utcnow|today)"
    r"|os\.(getpid|getppid|uname|urandom|sched_getaffinity)|uuid\.uuid[14]|(tempfile|secrets|platform|psutil)\..*"
)
_CLOCKS = re.compile(r"time\.(time|monotonic|perf_counter|process_time)(_ns)?|timeit\.default_timer")
_PARSES_TIMES = re.compile(r"numpy\.datetime64|pandas\.(Timestamp|to_datetime)")
_RUNS_PROGRAMS = re.compile(r"subprocess\..*|os\.popen")
_ASKS_THE_NODE = re.compile(r"(date|df|free|hostname|lscpu|mktemp|nproc|nvidia-smi|uname)( .*)?")
_FOLDER_OF_THE_JOB = re.compile(r"[A-Z_]*(SCRATCH|TMP|TEMP_?DIR|JOBFS)[A-Z_]*")
_READS_NOTHING = re.compile(rf"{_PURE.pattern}|{_BY_NODE.pattern}|(numpy\.)?random\..*")
_PARAMS = "teamster.params"
_FILES_OF_THE_NODE = ("/proc/", "/sys/", "/etc/")
_FROM_THE_MACHINE = re.compile(r".*(cpu_count|sched_getaffinity|is_available|device_count)|TMPDIR")
_ENVIRONMENT = re.compile(r"os\.(environ|getenv)\b.*")


@dataclass
class Origins:
    """What some statements draw on."""

    calls: set[str] = field(default_factory=set)  # dotted names outside the project
    texts: set[str] = field(default_factory=set)  # in the code that is seen to run
    volatile: set[str] = field(default_factory=set)
    reads_files: bool = False
    makes_sets: bool = False
    keeps_the_time: bool = False  # in an attribute or an entry
    scans_environment: bool = False  # it reads variables whose names it does not spell out
    statements: list[Statement] = field(default_factory=list)

    @property
    def self_contained(self) -> bool:
        """Whether the source alone decides the value."""
        return not self.reads_files and all(_PURE.fullmatch(call) for call in self.calls)

    @property
    def reads_outside(self) -> bool:
        return self.reads_files or bool(self.variables)

    @property
    def may_read_settings(self) -> bool:
        """Whether it may draw on more than the source, the time, the process and the machine."""
        unknown = [call for call in self.calls - self.volatile if not _READS_NOTHING.fullmatch(call)]
        return self.reads_outside or not all(map(is_environment, unknown))

    @property
    def varies_by_node(self) -> bool:
        """Whether a slot may rightly come to another value than the driver, whose own value still counts."""
        return (
            self._calls(_BY_NODE)
            or self._calls(_OF_THE_MOMENT)
            or self.keeps_the_time
            or (self._calls(_PARSES_TIMES) and not self.texts.isdisjoint({"now", "today"}))
            or (self._calls(_RUNS_PROGRAMS) and any(map(_ASKS_THE_NODE.fullmatch, self.texts)))
            or any(belongs_to_the_job(name) or _FOLDER_OF_THE_JOB.fullmatch(name) for name in self.variables)
            or any(text.startswith(_FILES_OF_THE_NODE) for text in self.texts)
        )

    def _calls(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, self.calls))

    @property
    def has_unnamed_inputs(self) -> bool:
        """Whether a volatile value may hold settings that come from neither a file nor a variable which it names."""
        if self.scans_environment or _PARAMS in self.calls or any(call.startswith("sys.argv") for call in self.calls):
            return True
        # A library may read variables too. Counting its value costs no reruns as long as the machine is the same.
        libraries = [call for call in self.calls - self.volatile if not is_standard(call) or "parse" in call]
        return bool(libraries) and all(map(_FROM_THE_MACHINE.fullmatch, self.volatile)) and self._has_entries()

    def _has_entries(self) -> bool:
        return any(True for statement in self.statements for _ in _entries_in(statement.node))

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
        origins.statements.append(statement)
        origins.scans_environment |= reading.builds_variable_names
        origins.texts |= reading.texts
        origins.makes_sets |= reading.makes_sets
        origins.reads_files |= reading.reads_files
        for use in reading.uses:
            counts = flows and (not use.deferred or use.returned)
            for place in lookup.places(statement.module, use):
                if not isinstance(place, Symbol):
                    _note(origins, place.dotted if isinstance(place, External) else place.name, use, reading, counts)
                    if isinstance(place, External) and _CLOCKS.fullmatch(place.dotted):
                        origins.keeps_the_time |= _is_stored(use, statement)
                elif (key := (place, use.arguments is None, counts)) not in seen:
                    seen.add(key)
                    waiting += [(each, each.reading, counts) for each in _run_by(place, use, origins)]
    return origins


def origins_of_expressions(module: Module, expressions: Sequence[ast.expr], lookup: Lookup) -> Origins:
    if not expressions:
        return Origins()
    return origins_of([Statement(module, ast.Expr(ast.Tuple(list(expressions), ast.Load())))], lookup)


def volatile_keys(origins: Origins, lookup: Lookup) -> set[str]:
    """The keys and attributes that are given the time, the process or the machine, as in `{"n": os.cpu_count()}`."""
    keys = set()
    for statement in set(origins.statements):
        for key, value in _entries_in(statement.node):
            causes = origins_of_expressions(statement.module, [value], lookup).volatile
            holds_entries = isinstance(value, ast.Dict)
            if not holds_entries and any(not cause.startswith("sys.argv") for cause in causes):
                keys.add(key)
    return keys


def _entries_in(statement: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    """Each key, keyword or attribute that a statement gives a value, with that value."""
    for node in ast.walk(statement):
        match node:
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    if isinstance(key, ast.Constant) and isinstance(key.value, str):
                        yield key.value, value
            case ast.keyword(str(name), value) | ast.Call(
                ast.Attribute(attr="setdefault"), [ast.Constant(str(name)), value]
            ):
                yield name, value
            case ast.Assign([ast.Subscript() | ast.Attribute() as target], value) if chain := chain_of(target):
                yield chain[-1].strip("[]'\""), value
            case ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
                yield name, value


def _is_stored(use: Use, statement: Statement) -> bool:
    """Whether a name is used in the value of a key, a keyword or an attribute."""
    nodes = [node for _, value in _entries_in(statement.node) for node in ast.walk(value)]
    return any(chain_of(node) == use.chain for node in nodes if isinstance(node, ast.expr))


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
    origins.reads_files |= dotted == _PARAMS
    if dotted.startswith("os.environ") and not use.write_only and not use.searched:
        origins.scans_environment |= not use.chain[-1].startswith("[") and not dotted.endswith(".setdefault")
    if counts and is_environment(dotted):
        origins.volatile.update(filter(_VOLATILE_VARIABLE.fullmatch, reading.texts))
    if counts and use.arguments == 0 and _VOLATILE_WITHOUT_ARGUMENTS.fullmatch(dotted):
        origins.volatile.add(dotted)
    if counts and _VOLATILE.fullmatch(dotted) and (use.arguments is not None or dotted.startswith("sys.")):
        origins.volatile.add(dotted)
