"""Plain functions. Only the last one needs anything from Teamster, to say that its result is a file."""

import ast
import statistics
from collections import Counter
from dataclasses import dataclass

import teamster as tm

TOP = 10
DECISIONS = (ast.If, ast.IfExp, ast.For, ast.AsyncFor, ast.While, ast.ExceptHandler, ast.match_case, ast.comprehension)


@dataclass(frozen=True)
class Function:
    name: str
    lines: int
    paths: int
    public: bool
    documented: bool


@dataclass(frozen=True)
class Module:
    name: str
    lines: int
    functions: list[Function]
    imports: set[str]
    raises: Counter

    @property
    def package(self):
        return self.name.partition(".")[0]


def measure(source, library):
    """What one source file holds."""
    name = ".".join(source.path.relative_to(library).with_suffix("").parts).removesuffix(".__init__")
    text = source.read_bytes()
    functions, imports, raises = [], set(), Counter()
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                functions.append(describe(node, name))
            case ast.Import():
                imports.update(alias.name.partition(".")[0] for alias in node.names)
            case ast.ImportFrom(level=0):
                imports.add(node.module.partition(".")[0])
            case ast.Raise(exc=ast.Call(func=ast.Name(id=kind))):
                raises[kind] += 1
    return Module(name, len(text.splitlines()), functions, imports, raises)


def describe(node, module):
    return Function(
        name=f"{module}:{node.lineno} {node.name}",
        lines=node.end_lineno - node.lineno + 1,
        paths=1 + sum(isinstance(inner, DECISIONS) for inner in ast.walk(node)),
        public=not node.name.startswith("_"),
        documented=ast.get_docstring(node) is not None,
    )


def combine(modules):
    """Rank packages, functions and exceptions across all files."""
    functions = [function for module in modules for function in module.functions]
    public = [function for function in functions if function.public]
    lines, raises, imports = Counter(), Counter(), {}
    for module in modules:
        lines[module.package] += module.lines
        raises += module.raises
        imports.setdefault(module.package, set()).update(module.imports - {module.package})
    users = Counter(name for names in imports.values() for name in names)
    reach = {package: len(reachable(package, imports)) for package in imports}
    return {
        "files": len(modules),
        "lines": sum(lines.values()),
        "functions": len(functions),
        "median_length": statistics.median(function.lines for function in functions),
        "documented": sum(function.documented for function in public) / len(public),
        "standalone": sorted(name for name, count in reach.items() if not count and not name.startswith("_")),
        "tables": {
            ("The largest packages", "Package", "Lines"): top(lines),
            ("What the rest depends on", "Module", "Packages that import it"): top(users),
            ("The most tangled functions", "Function", "Decisions + 1"): top({f.name: f.paths for f in functions}),
            ("The longest functions", "Function", "Lines"): top({f.name: f.lines for f in functions}),
            ("What goes wrong", "Exception", "Places that raise it"): top(raises),
        },
    }


def reachable(package, imports):
    found, waiting = set(), [package]
    while waiting:
        new = imports.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found - {package}


def top(counts):
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:TOP]


def write_report(summary):
    lines = [
        "# The Python standard library, measured",
        "",
        f"{summary['files']:,} files hold {summary['lines']:,} lines and {summary['functions']:,} functions.",
        f"Half of the functions have {summary['median_length']:g} lines or fewer, and {summary['documented']:.0%} of "
        "the public ones have a docstring.",
        f"These modules import nothing at all: {', '.join(f'`{name}`' for name in summary['standalone'])}.",
    ]
    for (title, what, amount), rows in summary["tables"].items():
        lines += ["", f"## {title}", "", f"| {what} | {amount} |", "|---|--:|"]
        lines += [f"| `{name}` | {count:,} |" for name, count in rows]
    path = tm.context().output / "report.md"
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return tm.File(path)
