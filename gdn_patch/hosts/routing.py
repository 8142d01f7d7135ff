"""Inside the server: whether ours or the host's own kernel takes a call."""

import functools
import importlib
import inspect
import logging
import os
from typing import Any

import torch
from torch import Tensor

from ..install import guard
from . import KERNELS_PACKAGE
from .rebind import Function
from .table import Host, Row

kernels = importlib.import_module(KERNELS_PACKAGE)

Sizes = tuple[int, int, int, int, torch.dtype]  # the fields of the kernels' Shape


@functools.cache
def say_once(host: Host, text: str, level: int = logging.INFO) -> None:
    logging.getLogger(guard.logger_name(host)).log(level, "gdn-decode %s", text)


def wants_invariance(host: Host) -> bool:
    return guard.is_on(os.environ, host.invariance_switch)


def _say_whose_schedules(host: Host, shape: Any, gpu: Any) -> None:
    heads = f"{shape.H},{shape.HV} heads on the {gpu.name}"
    if origin := kernels.schedule.origin(shape, gpu):
        say_once(host, f"takes the schedules for {heads} from {origin}")
    else:
        say_once(host, f"has no figures for {heads}. Run its `tune` for this model to get them")


@functools.cache
def ours_runs(host: Host, kernel: str, sizes: Sizes, device: torch.device) -> Any:
    """The rungs that say, by the heads in a batch, whether ours takes it."""
    if device.type != "cuda" and not kernels.launch.INTERPRETED:
        return kernels.tuning.always(kernel.startswith("packed"))
    shape, gpu = kernels.layout.Shape(*sizes), kernels.launch.gpu_of(device)
    if gpu.backend != "interpreter":
        _say_whose_schedules(host, shape, gpu)
    contest = functools.partial(kernels.schedule.ours_runs, shape=shape, gpu=gpu, host=host.package)
    if wants_invariance(host):  # the two kernels round differently, so one takes every batch
        group = next(group for group in kernels.tuning.GROUPS if kernel in group)
        return kernels.tuning.always(all(ours for name in group for _, ours in contest(name)))
    return contest(kernel)


def route(host: Host, name: str, describe: Function, stock: Function, **options: Any) -> Function:
    """`describe` takes a call's arguments, and gives (kernel, sizes, device, rows of the batch).

    It raises ValueError or IndexError for arguments that make no sense.
    """
    ours, warmed = getattr(kernels, name), set()

    def ours_if_supported(*arguments: Any, **named: Any) -> Any:
        try:
            return ours(*arguments, **named, **options)
        except ValueError as error:  # raised before anything is written
            text = f"leaves these calls to {host.title}'s own kernel: {error}"
            say_once(host, text, logging.WARNING)
            return stock(*arguments, **named)

    def warm_both(*arguments: Any, **named: Any) -> None:
        """On padding, so that neither is compiled while requests wait."""
        call = inspect.signature(ours).bind(*arguments, **named).arguments
        if (indices := call.get("ssm_state_indices")) is not None:
            for function in (ours_if_supported, stock):
                function(**call | {"ssm_state_indices": torch.full_like(indices, -1)})

    def choose(*arguments: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():  # the graph may serve any batch size
            return ours_if_supported(*arguments, **named)
        try:
            kernel, sizes, device, rows = describe(*arguments, **named)
        except (ValueError, IndexError):
            return stock(*arguments, **named)  # for the host's own error, or its own mode
        rungs = ours_runs(host, kernel, sizes, device)
        if len(rungs) > 1 and (kernel, sizes) not in warmed:
            warmed.add((kernel, sizes))
            warm_both(*arguments, **named)
        chosen = ours_if_supported if kernels.tuning.climb(rungs, rows * sizes[1]) else stock
        return chosen(*arguments, **named)

    return choose


def sizes_of(mixed_qkv: Tensor, state: Tensor) -> Sizes:
    _, HV, V, K = state.shape
    if min(HV, K) < 1:
        raise ValueError("there are no heads")
    return (mixed_qkv.shape[1] - HV * V) // (2 * K), HV, K, V, state.dtype


def describe_packed(
    kernel: str, mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor,
    scale: float, initial_state: Tensor, *_: Any, **__: Any,
) -> tuple[str, Sizes, torch.device, int]:  # fmt: skip
    return kernel, sizes_of(mixed_qkv, initial_state), initial_state.device, mixed_qkv.shape[0]


def packed(host: Host, row: Row, stock: Function, prefetch: bool = False) -> Function:
    describe = functools.partial(describe_packed, "packed, prefetch" if prefetch else "packed")
    name = "fused_recurrent_gated_delta_rule_packed_decode"
    return route(host, name, describe, stock, first_slot=row.first_slot, prefetch_state=prefetch)
