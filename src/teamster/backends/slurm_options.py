"""Reads sbatch's options as users write them: short, long or abbreviated."""

import re
from collections.abc import Iterable, Iterator

from teamster.backends.batch import split_option
from teamster.backends.slurm_site import read_time
from teamster.model.site import OptionEffects

GPU_OPTIONS = {"--gpus", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket"}
CLASHING = (
    {"--mem", "--mem-per-cpu", "--mem-per-gpu"},
    {"--requeue", "--no-requeue"},
    {"--cpus-per-task", "--cpus-per-gpu"},
    {"--ntasks", "--ntasks-per-node"},
)
"""sbatch refuses two options of one group, or lets them disagree."""

_LONG_NAMES = {
    "-A": "--account",
    "-a": "--array",
    "-C": "--constraint",
    "-c": "--cpus-per-task",
    "-e": "--error",
    "-G": "--gpus",
    "-J": "--job-name",
    "-M": "--clusters",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-q": "--qos",
    "-t": "--time",
    "-W": "--wait",
    "--tasks-per-node": "--ntasks-per-node",
}
_KNOWN = {
    *_LONG_NAMES.values(),
    *GPU_OPTIONS.union(*CLASHING),
    *("--comment", "--exclusive", "--export", "--gres", "--open-mode", "--reservation", "--test-only", "--wckey"),
    "--wrap",
}
"""The options that matter to Teamster. No other option of sbatch is the start of one of these."""
_QUEUE_OPTIONS = {"--partition", "--qos", "--clusters", "--reservation"}


def settings_in(line: str) -> Iterator[tuple[str, str]]:
    """Each option of a directive by its full long name, with its value."""
    words = split_option(line)
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, _, value = word.partition("=")
        elif word.startswith("-"):
            name, value = word[:2], word[2:]
        else:
            continue
        yield _full_name(name), value or ("" if following.startswith("-") else following)


def _full_name(name: str) -> str:
    """sbatch takes any start of a long option that no other shares."""
    if name in _KNOWN or name in _LONG_NAMES:
        return _LONG_NAMES.get(name, name)
    candidates = [known for known in _KNOWN if known.startswith(name)]
    return candidates[0] if len(candidates) == 1 else name


def value_of(lines: Iterable[str], option: str) -> str:
    """The last one counts. Empty if there is none."""
    return _settings(lines).get(option, "")


def effects_of(lines: Iterable[str]) -> OptionEffects:
    settings = _settings(lines)
    return OptionEffects(
        walltime=read_time(settings.get("--time", "")) or None,
        memory=_size(settings.get("--mem", "")),
        memory_per_core=_size(settings.get("--mem-per-cpu", "")),
        # With a value, such as `user`, the node is still shared among one's own jobs.
        whole_nodes=settings.get("--exclusive") == "",
        changes_queue=not _QUEUE_OPTIONS.isdisjoint(settings),
    )


def _settings(lines: Iterable[str]) -> dict[str, str]:
    return dict(setting for line in lines for setting in settings_in(line))


def _size(text: str) -> int | None:
    """In bytes. None for 0, which means all of the node's memory."""
    if not (match := re.fullmatch(r"(\d+)(?:([KMGT])B?)?", text.upper())):
        return None
    size: int = int(match[1]) * 1024 ** " KMGT".index(match[2] or "M")
    return size or None
