"""Prints what the docs show of the gdn-decode on its path, as JSON."""

import inspect
import json
import operator

import typer

import gdn_decode
import gdn_patch
from gdn_patch.cli import app

# Beside both packages' `__all__`, and the reference of each function there
IN_DOCSTRINGS = [
    *(f"{operation}.new_workspace" for operation in ("prefill", "attention", "moe")),
    *("deferred.entries_of", "layers.fused_recurrent_gated_delta_rule.forward", "RingFolder.fold"),
    *(f"ReplayDecoder.{method}" for method in ("step", "verify", "accept", "flush")),
]


def parameters(value):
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


def documented_names():
    references = [f"reference.{n}" for n in gdn_decode.__all__ if n in vars(gdn_decode.reference)]
    kernels = [*gdn_decode.__all__, *references, *IN_DOCSTRINGS]
    found = {name: operator.attrgetter(name)(gdn_decode) for name in kernels}
    found |= {name: getattr(gdn_patch, name) for name in gdn_patch.__all__}
    return {name: parameters(value) for name, value in found.items()}


def command_line():
    return [
        f"{name} {option}"
        for name, command in typer.main.get_command(app).commands.items()
        for parameter in command.params
        for option in parameter.opts
    ]


if __name__ == "__main__":
    print(json.dumps({"names": documented_names(), "command line": command_line()}))
