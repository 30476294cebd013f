"""docs/api.md against the code. A table's first column has names, in backticks, and a function's has its signature."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import click
import numpy as np
import pytest

import plait
from plait._cli.main import app

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
COMMON_OPTIONS = re.search(r"`\.\.\.` stands for `(.*?)`", PAGE)[1].split(", ")


def sections(text, marks):
    """The text before the first heading, and that under each."""
    start, *parts = re.split(rf"(?m)^{marks} (.*)\n", text)
    return start, dict(zip(parts[::2], parts[1::2], strict=True))


def rows(text):
    """What each cell has in backticks."""
    return [[re.findall("`(.*?)`", cell) for cell in row.split(" | ")] for row in re.findall(r"(?m)^\| `.*", text)]


def listed(text):
    return sorted(name for cells in rows(text) for name in cells[0])


def spelled(owner, name):
    value = getattr(owner, name, None)
    if inspect.isclass(value) or not callable(value):
        return name
    parameters = [each for each in inspect.signature(value).parameters.values() if each.name not in ("self", "cls")]
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    parts = str(signature)[1:-1].split(", ")
    if set(COMMON_OPTIONS) <= set(parts):
        parts = [*(part for part in parts if part not in COMMON_OPTIONS), "..."]
    return f"{name}({', '.join(parts)})"


def members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    inherited = dir(Exception) if issubclass(kind, Exception) else []
    return {name for name in [*dir(kind), *fields] if not name.startswith("_") and name not in inherited}


@pytest.mark.parametrize("title", ["plait", "plait.linalg", "plait.distributed", "plait.toolchain"])
def test_it_has_every_public_name_and_signature(title):
    module = import_module(title)
    top, below = sections(sections(PAGE, "##")[1][title], "###")
    names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    assert listed(top) == sorted(spelled(module, name) for name in names if name not in below)
    for name in names:
        if inspect.isclass(kind := getattr(module, name)):
            assert listed(below.get(name, "")) == sorted(spelled(kind, member) for member in members(kind))
    assert {name for name in dir(module) if not name.startswith("_")} == set(module.__all__)


def test_no_plan_has_more_than_a_plans_members():
    A, x = plait.matrix(np.eye(2)), np.ones(2)
    for call in [(plait.multiply, A, x), (plait.add, A, A), (plait.einsum, "i,i", x, x), (plait.einsum, "ij,j", A, x)]:
        plan = plait.plan(*call)
        assert {name for name in dir(plan) if not name.startswith("_")} == members(plait.Plan)
        _, *parameters = inspect.signature(plan).parameters.values()
        options = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]  # which takes them to refuse
        assert options == ["out", "alpha", "beta", "stream"]
    plan = plait.plan(plait.linalg.solve, A, x)
    assert {name for name in dir(plan) if not name.startswith("_")} == members(plait.Plan) | {"iterations", "residuals"}


def test_sectors_have_only_a_mappings_members():
    (sectors,) = plait.BlockLayout([{0: 2}], [(0,)]).sectors
    assert members(type(sectors)) == {"get", "items", "keys", "values"}


def test_nn_shows_only_its_module():
    pytest.importorskip("torch")
    assert dir(plait.nn) == ["Matrix"]


def test_it_has_every_command_and_flag():
    expected = {}
    for command in (app, *app.commands.values()):
        arguments = [each.metavar or each.name.upper() for each in command.params if isinstance(each, click.Argument)]
        options = [each for each in command.params if isinstance(each, click.Option)]
        usage = "plait" if command is app else " ".join(["plait", command.name, *arguments])
        expected[usage] = [flag for option in options for flag in (*option.opts, *option.secondary_opts)]
    assert {usage: flags for (usage,), flags, _ in rows(sections(PAGE, "##")[1]["Commands"])} == expected
