"""Whether ours or the host's own kernel takes a call."""

import functools
import inspect
import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from .. import settings
from ..features import Feature
from ..own_kernels import Gpu, Ranges, always, kernels
from . import checks, plugins
from .checks import CHECKS
from .checks.comparison import Draw, Results, compare
from .fallback import or_stock
from .patching import Function, Hook
from .states import STATES

Arguments = Mapping[str, Any]  # a call's, by name
Example = Callable[[Function, Arguments, int, Draw], Results]
_SLOTS = "ssm_state_indices"  # the argument in which -1 makes a row padding


class Batch(NamedTuple):
    """What decides who takes a call."""

    variant: "kernels.schedule.Variant[Any, Any]"
    shape: Hashable
    device: torch.device
    size: int  # in the unit of the variant's ranges


def wants_invariance() -> bool:
    return settings.may_be_on(os.environ, STATES.host.invariance_switch)


def why_invariance_forbids() -> str | None:
    said = f"{STATES.host.invariance_switch} needs the same kernels in every batch"
    return said if wants_invariance() else None


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" or kernels.launch.INTERPRETED


@functools.cache
def ours_runs(
    variant: "kernels.schedule.Variant[Any, Any]", shape: Hashable, device: torch.device | Gpu
) -> Ranges[bool]:
    if isinstance(device, Gpu):
        gpu = device
    elif runs_triton(device):
        gpu = kernels.launch.gpu_of(device)
    else:
        return always(variant.replaces_untuned)
    if not gpu.interpreted:
        what, remedy = f"{shape} on the {gpu.name}", "Run its `tune` for this model to get them"
        if origin := variant.origin(shape, gpu):
            STATES.say_once(f"takes the schedules for {what} from {origin}")
        else:
            STATES.say_once(f"has no figures for {what}. {remedy}")
    if wants_invariance():  # the two kernels round differently, so one takes every batch
        group = (member.ours_runs(shape, gpu, STATES.host.package) for member in variant.group)
        return always(all(all(ranges.values) for ranges in group))
    return variant.ours_runs(shape, gpu, STATES.host.package)


def kind_of(call: Arguments) -> Hashable:
    """All but the sizes and contents of its tensors."""
    return tuple(
        (name, (x.dtype, x.ndim) if isinstance(x, torch.Tensor) else repr(x))
        for name, x in call.items()
    )


def route(
    feature: Feature, ours: Function, describe: Callable[[Arguments], Batch], example: Example
) -> Hook:
    """For a function of the host that has the name and the parameters of `ours`.

    `describe` raises ValueError or LookupError for arguments that make no sense.
    `example` runs a function on a made-up call that is like a real one, with so many requests.
    """
    parameters = inspect.signature(ours).parameters
    positional = [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
    known, warmed, first_slot = frozenset(parameters), set(), STATES.row.first_slot

    def warm_both(stock: Function, call: Arguments) -> None:
        """On padding, so that neither is compiled while requests wait."""
        if call.get(_SLOTS) is not None:
            padded = {**call, _SLOTS: torch.full_like(call[_SLOTS], -1)}
            stock(**padded)
            ours(**padded, first_slot=first_slot)

    def compare_with(stock: Function, call: Arguments, device: torch.device) -> None:
        def run(size: int, draw: Draw, is_ours: bool) -> Results:
            function = functools.partial(ours, first_slot=first_slot) if is_ours else stock
            return example(function, call, size, draw)

        compare(run, CHECKS.sizes, device)

    @or_stock(feature)
    def choose(stock: Function, *arguments: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():  # inside a traced graph, nothing could catch our failure
            return NotImplemented
        if checks.stock_is_observed():
            return NotImplemented
        if len(arguments) > len(positional) or not known.issuperset(named):
            return NotImplemented  # as when the caller is tuning the host's kernel
        if plugins.changed(feature, {ours.__name__: stock}):
            return NotImplemented
        call = dict(zip(positional, arguments, strict=False), **named)
        try:
            variant, shape, device, size = describe(call)
        except (ValueError, LookupError):
            return NotImplemented  # for the host's own error, or its own mode
        ranges = ours_runs(variant, shape, device)
        if len(ranges) > 1 and (variant, shape) not in warmed:
            warmed.add((variant, shape))
            warm_both(stock, call)
        if not ranges.at(size):
            return NotImplemented
        if checks.is_needed(feature):
            check = functools.partial(compare_with, stock, call, device)
            if not CHECKS.allows(feature, (shape, kind_of(call)), call["a"], check):
                return NotImplemented
        return ours(*arguments, **named, first_slot=first_slot)

    return choose
