"""The text of a job script: shell quoting, the lines that prepare a job, and the user's template."""

import itertools
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from teamster.model.errors import ConfigError
from teamster.model.fields import suggest

SH_SHEBANG = re.compile(r"#!.*\b(?:ba|da|k|z)?sh\b")
STOPS = "teamster: the job stops"
"""How the last line of a log begins, when the script has ended itself for a failed line."""

# Unlike `set -e`, this spares sourced files and functions, which are seldom written to survive that.
STOP_ON_FAILURE = """\
tm_stop() { [ "$1" = 0 ] || { echo "teamster: the job stops, because this failed with status $1: $2" >&2; exit 1; }; }
if [ -n "$BASH_VERSION" ]; then trap 'tm_stop $((${#BASH_SOURCE[@]} > 1 ? 0 : $?)) "$BASH_COMMAND"' ERR
else set -e; fi"""

FIND_MODULE = """\
for file in "$MODULESHOME/init/bash" /etc/profile.d/*[lL]mod*.sh /etc/profile.d/*module*.sh; do
    if [ -n "$BASH_VERSION" ] && [ -r "$file" ] && ! command -v module >/dev/null; then . "$file"; fi
done"""


def quote(text: object) -> str:
    """One word for the shell. No line of it can pass for a directive, which some systems look for everywhere."""
    return re.sub(r"[\r\n]", r"\g<0>''", shlex.quote(str(text)))


def join(command: Iterable[object]) -> str:
    return " ".join(map(quote, command))


def setup_lines(setup: Sequence[str]) -> str:
    lines = []
    for entry in setup:
        lines.append(entry.replace("\r\n", "\n").rstrip("\r\n"))
        # The shell lets `a && b` pass when `a` fails. That is meant only where `a` is a test.
        if re.fullmatch(r"(?!\s*(?:\[|test |#|if |elif |while |until )).*&&.*[^\\&|({\s]\s*", lines[-1]):
            lines.append(f"tm_stop $? {quote(lines[-1])}")
    return "\n".join(lines)


def copy_errors(log: str) -> str:
    """Lines that copy standard error to a file. `tee` must outlast the job's signals, and a script that fails."""
    return f"exec 2> >(trap '' TERM INT USR2; exec tee -a {log} >&2); trap 'sleep 1' EXIT"


def split_header(script: str) -> tuple[list[str], list[str]]:
    """The comment lines at the top, where directives count, and the rest."""
    lines = script.rstrip("\n").split("\n")
    header = list(itertools.takewhile(lambda line: not line.strip() or line.lstrip().startswith("#"), lines))
    return header, lines[len(header) :]


def render_template(template: str, variables: Mapping[str, object]) -> str:
    import jinja2
    import jinja2.meta

    # The usual `{#` would start a comment at the shell's `${#name}`.
    jinja = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        comment_start_string="{##",
        comment_end_string="##}",
        finalize=_refuse_unset,
    )
    jinja.filters["quote"] = quote
    try:
        used = jinja2.meta.find_undeclared_variables(jinja.parse(template))
        if unknown := sorted(used - variables.keys()):
            raise ConfigError(f"template: there is no variable {unknown[0]!r}; {suggest(unknown[0], variables)}")
        if "command" not in used:
            raise ConfigError("template: nothing starts the worker; end it with the line `exec {{ command }}`")
        if variables["setup"] and "setup" not in used:
            raise ConfigError(
                "template: the pool's setup lines would be left out; add `{{ setup }}` before the command"
            )
        unset = {name: jinja2.Undefined(name=name) for name, value in variables.items() if value is None}
        script = jinja.from_string(template).render({**variables, **unset})
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"template: line {error.lineno}: {error.message}") from None
    except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError) as error:
        raise ConfigError(f"template: {error}") from None
    if not SH_SHEBANG.match(script):
        raise ConfigError("template: its first line must name a shell of the sh family; start it with `#!/bin/bash`")
    return script


def _refuse_unset(value: object) -> object:
    if name := getattr(value, "_undefined_name", None):
        raise ConfigError(
            f"template: {name} has no value for this job; set it in the pool, or put its line inside "
            f"`{{% if {name} %}}` and `{{% endif %}}`"
        )
    return value
