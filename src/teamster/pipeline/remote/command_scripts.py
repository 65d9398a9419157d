"""Finds the scripts that a shell command runs, from its text alone."""

import os
import re
import shlex
from collections.abc import Iterator

_WORD = r"""(?:[^\s;&|()<>`'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
_TOKEN = re.compile(rf"(?P<comment>#[^\n]*)|(?P<output>\d*>[>&|]?\s*{_WORD})|(?P<end>[;&|()`\n])|{_WORD}", re.DOTALL)
_INTERPRETER = re.compile(r"(.*/)?(python[\d.]*|R|Rscript|julia|perl|ruby|node|(ba|da|z)?sh)")
_SUFFIXES = (".py", ".R", ".r", ".Rmd", ".qmd", ".jl", ".pl", ".rb", ".js", ".sh", ".bash", ".awk")
_BEFORE_A_PROGRAM = re.compile(r"\w+=.*|[!{]|if|then|elif|else|while|until|do|time|exec|env|nice|nohup", re.DOTALL)


def scripts_in(line: str) -> Iterator[tuple[str, bool]]:
    """The path of each script that exists, from the working directory, and whether the command may write it.

    A script is a file that is run by its path or by an interpreter, or that has a script's suffix.
    """
    folder, named_before = "", set[str]()
    for words, outputs in _commands_in(line):
        while words and _BEFORE_A_PROGRAM.fullmatch(words[0]):
            del words[0]
        run = set(_files_run(words))
        for word in words:
            if (word in run or word.endswith(_SUFFIXES)) and os.path.isfile(path := os.path.join(folder, word)):
                yield path, word not in run or os.path.normpath(word) in named_before
        named_before.update(os.path.normpath(word) for word in [*words, *outputs] if word not in run)
        if len(words) == 2 and words[0] == "cd":
            folder = os.path.join(folder, words[1])


def _commands_in(line: str) -> Iterator[tuple[list[str], list[str]]]:
    """The words of each simple command, and the files that its output is sent to."""
    words: list[str] = []
    outputs: list[str] = []
    for token in _TOKEN.finditer(line.replace("\\\n", "") + "\n"):
        if token["end"]:
            yield words, outputs
            words, outputs = [], []
        elif token["output"]:
            outputs.append(_unquoted(token[0].partition(">")[2].lstrip(">&| \t\n")))
        elif not token["comment"]:
            words.append(_unquoted(token[0]))


def _unquoted(word: str) -> str:
    return "".join(shlex.split(word)) if re.search(r"""['"\\]""", word) else word


def _files_run(words: list[str]) -> Iterator[str]:
    if words and "/" in words[0]:
        yield words[0]
    for position, word in enumerate(words):
        if _INTERPRETER.fullmatch(word) or (position == 0 and word in (".", "source")):
            yield from [argument for argument in words[position + 1 :] if not argument.startswith("-")][:1]
