"""Prints all that a program could use of the gdn-decode on its path, as JSON."""

import ast
import enum
import importlib
import inspect
import json
from pathlib import Path

import typer

from gdn_patch.cli import app

KERNEL_MODULES = "reference layers decoder packed step tokens replay recurrent layout tuning"
MODULES = [
    *("gdn_decode", *(f"gdn_decode.{name}" for name in KERNEL_MODULES.split())),
    *("gdn_patch", "gdn_patch.cli", "gdn_patch.errors", "gdn_patch.__main__"),
]


def own_names(module):
    """Those that it exports or defines, not those that it only imports."""
    yield from getattr(module, "__all__", ())
    for statement in ast.parse(Path(module.__file__).read_bytes()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def parameters(value):
    if isinstance(value, enum.EnumMeta):
        return [member.value for member in value]
    if hasattr(value, "_fields"):
        return list(value._fields)
    if inspect.isclass(value):
        value = value.__init__
    if not inspect.isfunction(value):
        return []
    plain = (type(None), bool, int, float, str)
    return [
        f"{p.kind.name} {p.name}" + (f"={p.default!r}" if type(p.default) in plain else "")
        for p in inspect.signature(value).parameters.values()
    ]


def surface():
    found = {}
    for module in map(importlib.import_module, MODULES):
        own = set(own_names(module))
        for name, value in vars(module).items():
            if not name.startswith("_"):
                found[f"{module.__name__}.{name}"] = {
                    "own": name in own,
                    "takes": parameters(value),
                }
    return found


def command_line():
    return [
        f"{name} {option}"
        for name, command in typer.main.get_command(app).commands.items()
        for parameter in command.params
        for option in parameter.opts
    ]


if __name__ == "__main__":
    print(json.dumps({"names": surface(), "command line": command_line()}))
