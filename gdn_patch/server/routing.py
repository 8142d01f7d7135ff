"""Whether ours or the host's own kernel takes a call."""

import functools
import importlib
import inspect
import os
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import KERNELS_PACKAGE, settings
from ..hosts.table import Host, Replacement
from . import plugins
from .fallback import or_stock, say_once
from .rebind import Function

if TYPE_CHECKING:
    import gdn_decode as kernels
    import gdn_decode.delta_rule.schedule
    from gdn_decode.schedule import Gpu as Gpu
else:
    kernels = importlib.import_module(KERNELS_PACKAGE)
    Gpu = kernels.schedule.Gpu

Arguments = Mapping[str, Any]  # a call's, by name


class Batch(NamedTuple):
    """What decides who takes a call."""

    variant: "kernels.schedule.Variant[Any, Any]"
    shape: Hashable
    device: torch.device
    size: int  # in the unit of the variant's ranges


def wants_invariance(host: Host) -> bool:
    return settings.is_on(os.environ, host.invariance_switch)


def in_capture(tensor: torch.Tensor) -> bool:
    """Whether a launch on it would go into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


@functools.cache
def ours_runs(
    host: Host,
    variant: "kernels.schedule.Variant[Any, Any]",
    shape: Hashable,
    device: torch.device | Gpu,
) -> "kernels.tuning.Ranges[bool]":
    if isinstance(device, Gpu):
        gpu = device
    elif device.type == "cuda" or kernels.launch.INTERPRETED:
        gpu = kernels.launch.gpu_of(device)
    else:
        return kernels.tuning.always(variant.replaces_untuned)
    if not gpu.interpreted:
        what = f"{shape} on the {gpu.name}"
        if origin := variant.origin(shape, gpu):
            say_once(host, f"takes the schedules for {what} from {origin}")
        else:
            say_once(host, f"has no figures for {what}. Run its `tune` for this model to get them")
    if wants_invariance(host):  # the two kernels round differently, so one takes every batch
        group = (member.ours_runs(shape, gpu, host.package) for member in variant.group)
        return kernels.tuning.always(all(all(ranges.values) for ranges in group))
    return variant.ours_runs(shape, gpu, host.package)


def route(
    host: Host,
    replacement: Replacement,
    ours: Function,
    describe: Callable[[Arguments], Batch],
    stock: Function,
    *,
    slots: str = "ssm_state_indices",
    **options: Any,
) -> Function:
    """A function with `stock`'s parameters that calls it, or `ours` with these `options`.

    `describe` raises ValueError or LookupError for arguments that make no sense. `slots` names
    the argument in which -1 makes a row padding.
    """
    parameters = inspect.signature(ours).parameters
    positional = [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
    known, warmed, bypassed = frozenset(parameters), set(), {ours.__name__: stock}

    def warm_both(call: Arguments, ours_is_next: bool) -> None:
        """On padding, so that neither is compiled while requests wait."""
        if call.get(slots) is not None:
            padded = {**call, slots: torch.full_like(call[slots], -1)}
            # First, as ours may prefetch: it must follow neither the fill nor itself.
            stock(**padded)
            if not ours_is_next:
                ours(**padded, **options)

    def choose(*arguments: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():  # inside a traced graph, nothing could catch our failure
            return NotImplemented
        if len(arguments) > len(positional) or not known.issuperset(named):
            return NotImplemented  # as when the caller is tuning the host's kernel
        if plugins.changed(host, replacement, bypassed):
            return NotImplemented
        call = dict(zip(positional, arguments, strict=False), **named)
        try:
            variant, shape, device, size = describe(call)
        except (ValueError, LookupError):
            return NotImplemented  # for the host's own error, or its own mode
        ranges = ours_runs(host, variant, shape, device)
        if len(ranges) > 1 and (variant, shape) not in warmed:
            warmed.add((variant, shape))
            warm_both(call, ranges.at(size))
        return ours(*arguments, **named, **options) if ranges.at(size) else NotImplemented

    return or_stock(host, replacement, choose, stock)
