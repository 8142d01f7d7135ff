"""For each kernel: who is timed, and on what. Each contestant runs over the same layers."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import gdn_decode

from .inputs import Inputs, Layer
from .operations import Arguments
from .peers import Stock, fla_recurrent
from .timing import Race

RING_LENGTH = 16
DRAFT_LENGTH = 4
ROOM = 384 << 20  # bytes of state that a contestant goes through, over all its layers

Contestants = Mapping[str, Any]  # a function, or None where it does not exist

_ours_packed = gdn_decode.fused_recurrent_gated_delta_rule_packed_decode
_ours_replay = gdn_decode.fused_recurrent_gated_delta_rule_replayssm
_ours_tokens = gdn_decode.fused_sigmoid_gating_delta_rule_update


def _layer_count(state_bytes: int, room: int) -> int:
    """Enough that the graph's own launch hardly counts."""
    return min(max(room // state_bytes, 2), 128)


def _over(layers: list[Arguments], contestants: Contestants) -> dict[str, Callable[[], object]]:
    def run(function: Callable[..., object]) -> None:
        for arguments in layers:
            function(**arguments)

    return {name: partial(run, function) for name, function in contestants.items() if function}


def packed(layer: Layer, batch: int, stock: Stock | None, *, room: int = ROOM) -> Race:
    size = batch * layer.state_bytes
    inputs = Inputs(layer, "cuda")
    token = inputs.token(batch)
    layers = [token | inputs.weights_and_state(batch) for _ in range(_layer_count(size, room))]
    contestants = {
        "ours": _ours_packed,
        "prefetch": partial(_ours_packed, prefetch_state=True),
        "stock": stock and stock.packed,
        "other": stock and stock.other_packed,
    }
    return Race(_over(layers, contestants), len(layers))


def packed_and_copies(layer: Layer, batch: int, stock: Stock | None) -> Race:
    race = packed(layer, batch, stock)
    buffers = Inputs(layer, "cuda").normal(
        race.layers, 2, batch * layer.state_bytes // 4, dtype=torch.float32
    )
    # A large memcpy can be slower than an elementwise kernel: the faster is the yardstick.
    copies = {
        "memcpy": lambda: [target.copy_(source) for source, target in buffers],
        "copy": lambda: [torch.neg(source, out=target) for source, target in buffers],
    }
    return race._replace(contestants={**race.contestants, **copies})


def _stock_norm(stock: Any, out: torch.Tensor, z: torch.Tensor, weight: torch.Tensor) -> None:
    _, HV, V = z.shape
    rows = out.view(len(z), HV * V)
    stock.norm(rows, z.flatten(1), weight, rows, 1e-6, HV, V, True, "silu")


def separate_kernels(stock: Stock, recurrence: Callable[..., object], **x: Any) -> None:
    """What `decode_step(**x)` does, with vLLM's conv and norm around a packed function."""
    conv_arguments = x["mixed_qkv"], x["conv_state"], x["conv_weight"], None, "silu"
    qkv = stock.conv(*conv_arguments, conv_state_indices=x["indices"], validate_data=False)
    names = ("a", "b", "A_log", "dt_bias", "scale", "state", "out", "indices")
    recurrence(qkv, *(x[name] for name in names), True)
    if x["z"] is not None:
        _stock_norm(stock, x["out"], x["z"], x["norm_weight"])


def core(
    layer: Layer, batch: int, stock: Stock | None, *, norm: bool | None = None, room: int = ROOM
) -> Race:
    """Conv, recurrence and norm between a layer's two projections, which run alone as well.

    By default the norm is left out where the host leaves it to torch.compile.
    """
    if stock and (not stock.conv or (norm and not stock.norm)):
        stock = None
    norm = bool(not stock or stock.norm) if norm is None else norm
    inputs = Inputs(layer, "cuda")
    values = layer.HV * layer.V
    hidden, projected = inputs.normal(2, batch, layer.hidden)
    qkvz = inputs.normal(batch, layer.qkv_width + values)
    out = inputs.normal(batch, 1, layer.HV, layer.V)
    qkv, z = qkvz.split([layer.qkv_width, values], dim=1)
    shared = {"mixed_qkv": qkv, "z": z.unflatten(1, (layer.HV, layer.V)), "out": out}
    if not norm:
        shared |= {"z": None, "norm_weight": None}
    size = batch * layer.state_bytes + 2 * layer.hidden * (layer.qkv_width + 2 * values)
    layers = [
        inputs.step(batch)
        | shared
        | {
            "into": inputs.normal(qkvz.shape[1], layer.hidden) * layer.hidden**-0.5,
            "back": inputs.normal(layer.hidden, values),
        }
        for _ in range(min(max(4 * room // size, 2), 32))
    ]

    def between_projections(function: Callable[..., object]) -> Callable[..., object]:
        def run(into: torch.Tensor, back: torch.Tensor, **arguments: Any) -> None:
            torch.mm(hidden, into.T, out=qkvz)
            function(**arguments)
            torch.mm(out.view(batch, values), back.T, out=projected)

        return run

    def fused_without_norm(**x: Any) -> None:
        z, weight = x.pop("z"), x.pop("norm_weight")
        gdn_decode.decode_step(**x)
        _stock_norm(stock, out, z, weight)

    cores: dict[str, Callable[..., object]] = {"fused": gdn_decode.decode_step}
    if stock:
        if norm:
            cores["fused+norm"] = fused_without_norm
        recurrences = {
            "separate": partial(_ours_packed, prefetch_state=True),
            "stock": stock.packed,
            "other": stock.other_packed,
        }
        cores |= {n: partial(separate_kernels, stock, f) for n, f in recurrences.items() if f}
    cores["overhead"] = lambda **_: None
    return Race(_over(layers, {n: between_projections(f) for n, f in cores.items()}), len(layers))


def replay(
    layer: Layer, batch: int, stock: Stock | None, *, spread: bool = False, room: int = ROOM
) -> Race:
    """Whole cycles, with all rows at one position or spread over all of them."""
    inputs = Inputs(layer, "cuda")
    token = inputs.token(batch)
    count = _layer_count(batch * layer.state_bytes, room)
    position = torch.zeros(batch, dtype=torch.int32, device="cuda")
    flush = torch.zeros(batch, dtype=torch.int8, device="cuda")
    offsets = torch.arange(batch, device="cuda") * (7 if spread else 0)
    steps = itertools.count()

    def advance() -> None:
        due = (offsets + (step := next(steps))) % RING_LENGTH
        position.copy_(due.clamp(max=step))
        flush.copy_(due == RING_LENGTH - 1)

    def with_rings(layers: list[Arguments]) -> list[Arguments]:
        plan = {"write_pos": position, "is_flush": flush}
        return [x | inputs.rings(batch, RING_LENGTH) | plan for x in layers]

    def new_layers() -> list[Arguments]:
        return [token | inputs.weights_and_state(batch) for _ in range(count)]

    layers = new_layers()
    runs = _over(with_rings(layers), {"ours": _ours_replay, "stock": stock and stock.replay})
    if layer.allows_half_reads:  # on a pool of its own, as nobody else can read a split one
        runs |= _over(with_rings(new_layers()), {"half": partial(_ours_replay, half_reads=True)})
    runs |= _over(layers, {"packed": stock.packed if stock else _ours_packed})
    flush.fill_(1)  # so that the runs before the first `advance` leave no slot split
    return Race(runs, count, advance, RING_LENGTH)


def tokens(
    layer: Layer, batch: int, stock: Stock | None, *, length: int = DRAFT_LENGTH, room: int = ROOM
) -> Race:
    """Stock gets the dense q, k and v that its caller makes; those copies are not timed."""
    inputs = Inputs(layer, "cuda")
    shared = inputs.tokens([length] * batch, length)
    layers = [
        shared | {"initial_state": inputs.weights_and_state(batch * length)["initial_state"]}
        for _ in range(_layer_count(batch * length * layer.state_bytes, room))
    ]
    dense = {name: shared[name].contiguous() for name in ("q", "k", "v", "a", "b")}
    runs = _over(layers, {"ours": _ours_tokens})
    runs |= _over([x | dense for x in layers], {"stock": stock and stock.tokens})
    row = inputs.step(batch * length)
    z, weight, out = row["z"], row["norm_weight"], row["out"]

    def as_packed(**x: Any) -> None:
        gates = x["a"], x["b"], x["A_log"], x["dt_bias"]
        slots = x["ssm_state_indices"][:, 0]
        _ours_packed(row["mixed_qkv"], *gates, x["scale"], x["initial_state"], out, slots, True)

    def ours_and_norm(**x: Any) -> None:
        _stock_norm(stock, _ours_tokens(**x)[0], z, weight)

    def cuda(kernel: Any, **x: Any) -> None:
        gates = x["a"], x["b"], x["A_log"], x["dt_bias"]
        requests = x["ssm_state_indices"], x["cu_seqlens"], x["num_accepted_tokens"]
        norm = z, weight, out[:, 0], x["scale"], 1e-6
        kernel(row["mixed_qkv"], *gates, *requests, x["initial_state"], *norm)

    if length == 1:
        runs |= _over(layers, {"packed": as_packed})
    elif stock and stock.norm and stock.cuda_tokens and layer.HV // layer.H in (1, 2, 3, 4, 8):
        runs |= _over(
            layers, {"ours+norm": ours_and_norm, "cuda": partial(cuda, stock.cuda_tokens)}
        )
    return Race(runs, len(layers))


def for_fla(arguments: Arguments) -> Arguments:
    x = dict(arguments)
    return {name[0]: x.pop(name).contiguous() for name in ("query", "key", "value")} | x


def recurrent(layer: Layer, batch: int, stock: Stock | None, *, room: int = ROOM) -> Race:
    """FLA gets dense q, k and v; the copies that it would make first are not timed."""
    inputs = Inputs(replace(layer, state_dtype=torch.float32), "cuda")
    count = _layer_count(batch * inputs.layer.state_bytes, room)
    layers = [inputs.recurrent(batch) for _ in range(count)]
    runs = _over(layers, {"ours": gdn_decode.fused_recurrent_gated_delta_rule})
    return Race(runs | _over([for_fla(x) for x in layers], {"fla": fla_recurrent()}), count)
