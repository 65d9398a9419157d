"""Checks for the values of settings. Each returns the value in its settled form or raises `ConfigError`."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from teamster.model.errors import ConfigError
from teamster.model.units import Seconds, parse_time

Check = Callable[[Any], Any]

_DECIMAL_GPUS = re.compile(r"(?:([\w.+-]+)\s*:\s*)?(\d*\.\d+)", re.ASCII)

# What other tools call our keys, where spelling alone would not find them.
_ALSO_CALLED = {
    "queue": ("partition",),
    "account": ("project",),
    "cores": ("cpus", "cpu", "ncpus", "threads", "cpus_per_task"),
    "memory": ("mem", "ram", "mem_gb", "mem_mb"),
    "gpus": ("gres", "ngpus", "gpus_per_node", "gpus_per_task"),
    "walltime": ("time", "time_limit", "duration", "timeout_min"),
    "duration": ("time", "walltime", "runtime", "timeout_min"),
    "ranks": ("nodes", "ntasks", "tasks_per_node", "ntasks_per_node"),
    "notice": ("signal_delay_s",),
    "pool": ("queue", "partition"),
    "setup": ("modules", "job_script_prologue"),
    "backend": ("scheduler",),
}
# What other tools call the settings that only a pool has.
_POOL_KEYS = {
    "partition": "queue",
    "queue": "queue",
    "account": "account",
    "project": "account",
    "setup": "setup",
    "qos": "options",
    "constraint": "options",
    "additional_parameters": "options",
}


class Gpus(NamedTuple):
    """So many GPUs, of one model or of any."""

    number: int = 0
    model: str | None = None

    def __bool__(self) -> bool:
        return self.number > 0

    def __str__(self) -> str:
        return f"{self.model}:{self.number}" if self.model else str(self.number)

    @property
    def amount(self) -> int:
        return self.number

    def tasks_on(self, devices: int) -> int:
        """How many tasks with this request so many devices hold."""
        return devices // self.number

    def devices_for(self, tasks: int) -> int:
        return tasks * self.number


@dataclass(frozen=True)
class GpuShare:
    """A part of one GPU. Only tasks ask for that: jobs have whole ones."""

    amount: float
    model: str | None = None
    number = 1
    """How many devices the task sees."""

    def __str__(self) -> str:
        return f"{self.model}:{self.amount:g}" if self.model else f"{self.amount:g}"

    def tasks_on(self, devices: int) -> int:
        """A share is never split over two devices, so what is left of each stays unused."""
        return devices * int((1 + 1e-9) / self.amount)

    def devices_for(self, tasks: int) -> int:
        return math.ceil(tasks / self.tasks_on(1))


def checked(values: Mapping[str, Any], checks: Mapping[str, Check], where: str) -> dict[str, Any]:
    """Settle each of `values` with its check. `where` starts every message; a value of None counts as unset."""
    settled = {}
    for key, value in values.items():
        if key not in checks:
            raise ConfigError(f"{where}: unknown key {key!r}; {_advice_on_key(str(key), checks)}")
        if value is not None:
            try:
                settled[key] = checks[key](value)
            except ConfigError as error:
                raise ConfigError(f"{where}: {key}: {error}") from None
    return settled


def checked_value(key: str, value: object, check: Check, where: str) -> Any:
    """As `checked`, for one setting. None stays None."""
    return checked({key: value}, {key: check}, where).get(key)


def _advice_on_key(wrong: str, valid: Mapping[str, Check]) -> str:
    """Other tools put the batch system's name before a key, as in `slurm_partition`, and have no pools."""
    bare = re.sub(r"^(slurm|sbatch|pbs|sge|lsf|condor|htcondor)_", "", wrong.lower())
    key = _POOL_KEYS.get(bare)
    if key in valid:
        return f"did you mean {key!r}?"
    if key and "pool" in valid:
        return (
            f"that is a pool's `{key}`. Set it under [pools.name] in teamster.toml, or write "
            f"tm.Cluster(pools={{'name': tm.Pool({key}=...)}}), and choose that pool with pool='name'"
        )
    if key and "pools" in valid:
        return f"that is a pool's `{key}`. Write pools={{'name': tm.Pool({key}=...)}}"
    return suggest(bare, valid)


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The nearest valid spelling as a question, or else the list of them."""
    names = sorted(valid)
    nearest = [name for name in names if name.lower() == wrong.lower() or wrong.lower() in _ALSO_CALLED.get(name, ())]
    nearest += difflib.get_close_matches(wrong.lower()[:100], names, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    if not names:
        return "there are none here"
    listed = names if len(names) <= 30 else [*names[:30], "..."]
    return f"choose from {', '.join(listed)}"


def integer(value: object) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        unquoted = isinstance(value, str) and value.strip().isdigit()
        raise ConfigError(f"{value!r} is not a whole number" + ("; write it without quotes" if unquoted else ""))
    return int(value.__index__())


def at_least(least: int) -> Callable[[object], int]:
    def check(value: object) -> int:
        if (number := integer(value)) < least:
            raise ConfigError(f"{number} is too small; the least is {least}")
        return number

    return check


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{value!r} is not true or false; write one of them, without quotes")
    return value


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise ConfigError(f"{value!r} is not text; put it in quotes")
    if "\0" in value:
        raise ConfigError(f"{value!r} holds a NUL character; remove it")
    return value


def path(value: object) -> str | Path:
    """Text stays text, since only that has its variables filled in."""
    if not (written := text(value)):
        raise ConfigError("it is empty; write a path, or leave it out")
    return written if isinstance(value, str) else Path(written)


def line(value: object) -> str:
    """Text that stays within one directive."""
    settled = text(value).strip()
    if not settled or not settled.isprintable():
        raise ConfigError(f"{value!r} is empty or holds a line break or control character; write one line of text")
    return settled


def one_of(*choices: str) -> Callable[[object], str]:
    def check(value: object) -> str:
        if (choice := line(value).lower()) not in choices:
            raise ConfigError(f"{value!r} is not known; {suggest(choice, choices)}")
        return choice

    return check


def several(check: Callable[[object], str]) -> Callable[[object], tuple[str, ...]]:
    """A list of texts, or a single one."""
    return lambda value: tuple(map(check, value if isinstance(value, list | tuple) else [value]))


def table(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{value!r} is not a table of keys and values")
    return dict(value)


def positive_time(value: object) -> Seconds:
    if not (seconds := parse_time(value)):
        raise ConfigError(f'{value!r} is zero; write a time such as "30m", or leave it out')
    return seconds


def gpus(value: object) -> Gpus:
    if isinstance(value, Gpus):
        return value
    if not isinstance(value, str):
        return Gpus(at_least(0)(value))
    match = re.fullmatch(r"(?:([\w.+-]+)\s*:\s*)?(\d{1,6})", value.strip(), re.ASCII)
    if not match:
        raise ConfigError(f'{value!r} is not a number of GPUs; write a count, or a model and a count: "a100:4"')
    return Gpus(int(match[2]), match[1])


def gpus_of_task(value: object) -> Gpus | GpuShare:
    """As `gpus`, or else a share of one."""
    if isinstance(value, GpuShare):
        return value
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        model, amount = None, float(value)
    elif isinstance(value, str) and (match := _DECIMAL_GPUS.fullmatch(value.strip())):
        model, amount = match[1], float(match[2])
    else:
        return gpus(value)
    if amount.is_integer():
        return Gpus(at_least(0)(int(amount)), model)
    if not 0.001 <= amount < 1:
        raise ConfigError(f"{value!r} is neither a whole number nor a share of one GPU; a share is from 0.001 to 1")
    return GpuShare(amount, model)


def tags(value: object) -> dict[str, float]:
    if not isinstance(value, Mapping):
        raise ConfigError(f'{value!r} is not a table of amounts, such as {{"scratch": 1}}')
    for name, amount in value.items():
        if isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 < amount < float("inf"):
            raise ConfigError(f"{name!r} has the amount {amount!r}; write a number above 0")
    return {line(name): amount for name, amount in value.items()}


def environment(value: object) -> dict[str, str]:
    variables = table(value)
    for name in variables:
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
            raise ConfigError(f"{name!r} cannot name a variable; use letters, digits and underscores")
    return {name: str(given) if type(given) in (int, float) else text(given) for name, given in variables.items()}
