"""Random compositions of each, cross, group, flatten, pick and Skip give what plain sequential code gives."""

import random
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import teamster as tm
from teamster.pipeline import maintenance

from support.pipelines import Bench, Killed, layout_of, run

pytestmark = pytest.mark.quick

SKIPPED = object()
KINDS = ["each", "cross", "matched", "group", "flatten", "flatten matched", "group flatten", "cross flatten", "pick"]


def canonical(value):
    if isinstance(value, dict):
        return sorted((repr(key), canonical(part)) for key, part in value.items())
    return [canonical(part) for part in value] if isinstance(value, list | tuple) else value


def compute(constant, lists, key, inputs):
    """Equal values, empty ones and skips are all common."""
    number = zlib.crc32(repr([constant, key, canonical(inputs)]).encode())
    if number % 7 == 0:
        raise tm.Skip(f"number {number}")
    parts = {f"p{(number // 100 + index) % 4}": (number + index) % 2 for index in range(number // 10 % 4)}
    return {"n": number % 3, "parts": list(parts.values()) if lists and number // 1000 % 2 else parts}


def task(name, constant, lists, *inputs):
    key = tm.context().key if constant % 2 else None
    if Path("broken").exists() and zlib.crc32(repr(canonical(inputs)).encode()) % 3 == 0:
        raise ValueError
    with open("calls", "a") as log:
        print(name, constant, tm.context().key, inputs, file=log)
    return compute(constant, lists, key, inputs)


def checksum(value):
    return zlib.crc32(repr(canonical(value)).encode())


def first_letter(key):
    return str(key[-1] if isinstance(key, tuple) else key)[0]


@dataclass
class Model:
    """A target, evaluated one branch after another."""

    rows: dict
    is_dict: bool
    spliced: bool = False
    """Whether crossing extends its keys, as it does those that Teamster made."""
    parts: int = 1
    after_group: bool = False
    leading: list = field(default_factory=list)
    """Earlier targets whose keys start this one's."""

    def whole(self, keys=None):
        kept = {key: self.rows[key] for key in (self.rows if keys is None else keys) if self.rows[key] is not SKIPPED}
        return kept if self.is_dict else list(kept.values())


def as_tuple(key):
    return key if isinstance(key, tuple) else (key,)


def flattened(model):
    rows = {}
    for key, value in model.rows.items():
        if value is not SKIPPED:
            parts = value["parts"]
            inner = parts.items() if isinstance(parts, dict) else enumerate(parts)
            rows |= {(*as_tuple(key), own): part for own, part in inner}
    return Model(rows, True, True, model.parts + 1, model.after_group)


def grouped(model, by):
    members = {}
    for key in model.rows:
        if callable(by):
            members.setdefault(by(key), []).append(key)
        else:
            parts = tuple(as_tuple(key)[position] for position in as_tuple(by))
            members.setdefault(parts if isinstance(by, tuple) else parts[0], []).append(key)
    rows = {key: model.whole(own) or SKIPPED for key, own in members.items()}
    return Model(rows, True, isinstance(by, tuple), len(as_tuple(by)), True)


def crossed(first, second):
    rows = {
        (*as_tuple(one), *as_tuple(other)): [first.rows[one], second.rows[other]]
        for one in first.rows
        for other in second.rows
    }
    is_dict = first.is_dict or second.is_dict
    return Model(rows, is_dict, True, first.parts + second.parts, first.after_group or second.after_group)


class Study:
    """A random pipeline, which can be edited. `define` builds it for Teamster and for the model side by side."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lists = seed % 2 == 1
        self.samples = {name: self.random.randrange(3) for name in "ABC"}
        self.steps = [self.new_step() for _ in range(6)]

    def new_step(self):
        return [self.random.choice(KINDS), self.random.randrange(4), self.random.random()]

    def edit(self):
        choice, step = self.random.randrange(6), self.random.choice(self.steps)
        if choice < 2:
            self.samples[self.random.choice("ABCDE")] = self.random.randrange(3)
        elif choice == 2 and len(self.samples) > 1:
            del self.samples[self.random.choice(list(self.samples))]
        elif choice == 3:
            self.samples = dict(self.random.sample(list(self.samples.items()), len(self.samples)))
        elif choice == 4:
            step[1] = self.random.randrange(4)
        else:
            step[:] = self.new_step()

    def define(self):
        self.pipeline, self.models = tm.Pipeline(), {}
        samples = list(self.samples.values()) if self.lists else self.samples
        rows = dict(enumerate(samples)) if self.lists else samples
        self.add("root", 0, [tm.each(samples)], Model({key: [value] for key, value in rows.items()}, not self.lists))
        for number, (kind, constant, seed) in enumerate(self.steps):
            marks, inputs = self.arguments(kind, random.Random(seed), f"t{number}")
            self.add(f"t{number}", constant, marks, inputs)
        for name in self.models:
            self.pipeline.add(f"{name} whole", checksum, self.pipeline[name])
        return self.pipeline

    def arguments(self, kind, choose, new_name):
        """The marks for Teamster, and for the model the list of inputs of each branch."""
        small = [name for name, model in self.models.items() if model.parts < 4]
        name = choose.choice([*small, small[-1], small[-1]])
        target, model = self.pipeline[name], self.models[name]
        mark, leading = tm.each(target), [*model.leading, name]
        if "flatten" in kind:
            mark, model = tm.flatten(target.pick("parts")), flattened(model)
        elif kind == "pick":
            rows = {key: value if value is SKIPPED else value["n"] for key, value in model.rows.items()}
            mark, model = tm.each(target.pick("n")), Model(**vars(model) | {"rows": rows})
        if "group" in kind:
            by = choose.choice([0, 0, -1, first_letter, model.parts - 1, *[(0, 1), (1, 0)] * (model.parts > 1)])
            if by == 0 and kind == "group" and model.parts > 1:
                model.leading = [*model.leading, new_name]
            mark, model, leading = tm.group(mark if "flatten" in kind else target, by=by), grouped(model, by), []
        if "cross" in kind:
            other_name = choose.choice([each for each in small if self.models[each].parts == 1])
            other_mark, other = tm.cross(self.pipeline[other_name]), self.models[other_name]
            if model.parts > 1 and not model.is_dict:  # a crossed list adds only one part to the keys of a dict
                other_mark, other = tm.cross([5, 6]), Model({0: 5, 1: 6}, False)
            if choose.random() < 0.5:
                return [other_mark, tm.cross(mark if "flatten" in kind else target)], crossed(other, model)
            inputs = crossed(model, other)
            inputs.leading = leading
            return [mark, other_mark], inputs

        inputs = Model(**vars(model) | {"rows": {key: [value] for key, value in model.rows.items()}})
        inputs.leading = leading
        shorter = [each for each in leading if each in self.models and self.models[each].parts < model.parts]
        if "matched" not in kind or not shorter:
            return [mark], inputs
        other_name = choose.choice(shorter)
        other = self.models[other_name]
        for key, values in inputs.rows.items():
            start = key[: other.parts]
            values.append(other.rows.get(start if start in other.rows else start[0], SKIPPED))
        if len(other.rows) == len(model.rows) and not model.is_dict:  # a list is paired by position
            inputs.is_dict = None
        return [mark, tm.each(self.pipeline[other_name])], inputs

    def add(self, name, constant, marks, model):
        if model.is_dict is None:
            marks, model.is_dict = marks[:1], False
            model.rows = {key: inputs[:1] for key, inputs in model.rows.items()}
        self.pipeline.add(name, task, name, constant, self.lists, *marks)
        for key, inputs in model.rows.items():
            model.rows[key] = SKIPPED
            if not any(value is SKIPPED for value in inputs):
                with suppress(tm.Skip):
                    model.rows[key] = compute(constant, self.lists, key if constant % 2 else None, inputs)
        self.models[name] = model

    def disturb(self):
        """Leave the store as a failed, killed or partial run would."""
        choice, seed = self.random.randrange(5), self.random.random()
        if choice == 0:
            Path("broken").touch()
            with suppress(tm.PipelineFailed):
                run(self.pipeline, errors=self.random.choice(["stop", "continue", "omit"]), seed=seed)
            Path("broken").unlink()
        elif choice == 1:
            calls = self.random.randrange(20)

            def die(bench):
                if len(bench.ran) >= calls:
                    raise Killed

            with suppress(Killed):
                Bench(seed, die).run(self.pipeline)
        elif choice == 2:
            run(self.pipeline, self.random.choice(list(self.models)), first=2, seed=seed)


def check(seed, edits):
    study = Study(seed)
    for _ in range(edits):
        pipeline = study.define()
        study.disturb()
        run(pipeline, seed=study.random.random())
        for name, model in study.models.items():
            value = pipeline.read(name)
            assert value == model.whole(), name
            assert model.after_group or list(value) == list(model.whole()), name
            assert pipeline.read(f"{name} whole") == checksum(model.whole())
        # Now all branches are known from the start, where before they came in a random order.
        assert pipeline.outdated() == []
        if study.lists:
            maintenance.clean(layout_of(pipeline), pipeline, delete=True)
            assert run(pipeline) == []
        study.edit()
    return study


@pytest.mark.parametrize("seed", range(12))
def test_any_composition_gives_the_sequential_result_through_any_edits(seed):
    check(seed, edits=4)


@pytest.mark.parametrize("seed", range(100, 108, 2))
def test_no_branch_is_built_twice_from_the_same_inputs(seed):
    study = Study(seed)
    for _ in range(4):
        run(study.define(), seed=study.random.random())
        study.samples[study.random.choice("ABCDE")] = study.random.randrange(3)
    calls = Path("calls").read_text().splitlines()
    assert len(calls) == len(set(calls)) > 3
