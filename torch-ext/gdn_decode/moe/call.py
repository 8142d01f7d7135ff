"""A call's arguments, their checks, and the layout of its scratch memory."""

from typing import NamedTuple

from torch import Tensor

from .. import layout
from ..layout import FLAGS, FLOATS, UnsupportedError
from ..schedule import Gpu
from .experts import FP8, Experts, block_side, orders
from .schedules import Shape

MOST_EXPERTS, MOST_CHOSEN = 1024, 16
ACTIVATIONS = ("silu", "swiglu_oai")

_MOST_UNITS = 2**30  # in a call, over all tokens and their experts
_NARROWEST_BLOCK = 16  # one load of FP8 weights has one scale
_LINE = 32  # floats in a cache line


class Call(NamedTuple):
    x: Tensor
    w13: Tensor
    w2: Tensor
    w13_scale: Tensor | None
    w2_scale: Tensor | None
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    shared_w13: Tensor | None
    shared_w2: Tensor | None
    shared_w13_scale: Tensor | None
    shared_w2_scale: Tensor | None
    shared_w13_bias: Tensor | None
    shared_w2_bias: Tensor | None
    router_weight: Tensor | None
    router_bias: Tensor | None
    router_logits: Tensor | None
    shared_gate: Tensor | None
    is_padding: Tensor | None
    out: Tensor
    shared_out: Tensor | None
    workspace: Tensor
    top_k: int
    activation: str
    gate_up: str
    shared_gate_up: str

    @property
    def experts(self) -> Experts:
        return Experts(*self[1:7], self.gate_up)

    @property
    def shared(self) -> Experts | None:
        return None if self.shared_w13 is None else Experts(*self[7:13], self.shared_gate_up)  # type: ignore[arg-type]


class Scratch(NamedTuple):
    """Offsets in a token's floats. They start with a rank, of up to two floats, for each expert."""

    shared_share: int
    hidden: int  # of each chosen expert, then of the shared one
    size: int


def scratch_of(experts: Experts, shared: Experts | None, top_k: int) -> Scratch:
    """Shapes that make no sense pass here, so that `check` can name the fault."""
    E, inner = experts.w2.shape[0], experts.w2.shape[-1]
    units = max(top_k, 0) * inner + (0 if shared is None else shared.w2.shape[-1])
    hidden = (2 * E // _LINE + 1) * _LINE
    return Scratch(2 * E, hidden, hidden + -(-units // _LINE) * _LINE)


def _check_scale(name: str, scale: Tensor | None, weight: Tensor, gpu: Gpu) -> None:
    if (scale is None) == (weight.dtype == FP8):
        raise UnsupportedError(
            f"`{name}`: expected scales for FP8 weights and for no others, got "
            f"{'none' if scale is None else 'some'} for {weight.dtype}"
        )
    if scale is None:
        return
    if not gpu.reads_fp8:
        raise UnsupportedError(f"`{name}`: FP8 needs sm_89 or newer, and this is sm_{gpu.arch}")
    sizes = {"E": len(weight), "blocks down": None, "blocks across": None}
    layout.expect(name, scale, sizes, weight.device, dense_from=3)
    (_, rows, columns), (_, down, across) = weight.shape, scale.shape
    fits = all(
        n and -(-size // block_side(size, n)) == n for size, n in ((rows, down), (columns, across))
    )
    if not fits or (across > 1 and block_side(columns, across) < _NARROWEST_BLOCK):
        raise UnsupportedError(
            f"`{name}`: expected one scale for each block of weights {[rows, columns]}, whose "
            f"sides are powers of two and at least {_NARROWEST_BLOCK} across, got {[down, across]}"
        )


def _check_halves(name: str, inner: int, down: int) -> None:
    """Hosts also scale gate and up apart. An even count could mean that, and read otherwise."""
    if down % 2 == 0 and inner % (side := block_side(2 * inner, down)):
        raise UnsupportedError(
            f"`{name}`: {down} blocks down may be of {side} rows each, or divide the gate's and "
            f"the up's {inner} rows apart. Repeat the scales to give one for each row"
        )


def _check_experts(name: str, experts: Experts, E: int | None, x: Tensor, gpu: Gpu) -> int:
    """Return the inner size."""
    (w13, w2), C, device = experts[:2], x.shape[1], x.device
    if not {w13.dtype, w2.dtype} <= {*FLOATS, FP8}:
        raise UnsupportedError(
            f"`{name}`: expected bf16, fp16, fp32 or float8_e4m3fn weights, got {w13.dtype} and "
            f"{w2.dtype}. Leave packed ones, such as MXFP4, to the host's kernels"
        )
    sizes = {"E": E, "C": C, "I": None}
    layout.expect(f"{name}.w2", w2, sizes, device, dense_from=2, dtypes=(w13.dtype,))
    E, _, inner = w2.shape
    if not w2.numel():
        raise ValueError(f"`{name}.w2`: expected sizes above 0, got {list(w2.shape)}")
    sizes = {"E": E, "2I": 2 * inner, "C": C}
    layout.expect(f"{name}.w13", w13, sizes, device, dense_from=2, dtypes=(w2.dtype,))
    for field, weight, rows in (("w13", w13, "2I"), ("w2", w2, "C")):
        _check_scale(f"{name}.{field}_scale", getattr(experts, f"{field}_scale"), weight, gpu)
        if (bias := getattr(experts, f"{field}_bias")) is not None:
            layout.expect(
                f"{name}.{field}_bias", bias, {"E": E, rows: sizes[rows]}, device, dense_from=1
            )
    if experts.w13_scale is not None:
        _check_halves(f"{name}.w13_scale", inner, experts.w13_scale.shape[1])
    known = orders(inner)
    if experts.gate_up not in known:
        raise ValueError(
            f"`{name}.gate_up`: expected one of {list(known)}, got {experts.gate_up!r}"
        )
    if inner % known[experts.gate_up].run:
        raise ValueError(f"`{name}.gate_up`: blocks of 32 do not divide an inner size of {inner}")
    return inner


def _check_router(call: Call, E: int) -> None:
    (T, C), device = call.x.shape, call.x.device
    if (call.router_weight is None) == (call.router_logits is None):
        raise ValueError("`router_weight` and `router_logits`: expected one of them")
    if call.router_bias is not None and call.router_weight is None:
        raise ValueError("`router_bias`: expected none with `router_logits`, which include it")
    shapes: dict[str, dict[str, int | None]] = {
        "router_weight": {"E": E, "C": C},
        "router_bias": {"E": E},
        "router_logits": {"T": T, "E": E},
        "shared_gate": {"C": C},
    }
    for name, sizes in shapes.items():
        if (tensor := getattr(call, name)) is not None:
            layout.expect(name, tensor, sizes, device, dense_from=len(sizes) - 1)
    if not 1 <= call.top_k <= E:
        raise ValueError(f"`top_k`: expected 1 to the {E} experts, got {call.top_k}")
    if E > MOST_EXPERTS or call.top_k > MOST_CHOSEN:
        raise UnsupportedError(
            f"`experts` and `top_k`: expected at most {MOST_CHOSEN} of {MOST_EXPERTS}, "
            f"got {call.top_k} of {E}"
        )


def check(call: Call, gpu: Gpu) -> Shape:
    x, shared, device = call.x, call.shared, call.w13.device
    layout.expect("x", x, {"T": None, "C": None}, device, dense_from=1)
    (T, C), inner = x.shape, _check_experts("experts", call.experts, None, x, gpu)
    shared_inner = 0 if shared is None else _check_experts("shared", shared, 1, x, gpu)
    _check_router(call, len(call.w13))
    if call.activation not in ACTIVATIONS:
        raise ValueError(f"`activation`: expected one of {ACTIVATIONS}, got {call.activation!r}")
    for name in ("shared_gate", "shared_out"):
        if shared is None and getattr(call, name) is not None:
            raise ValueError(f"`{name}`: expected none, as there is no `shared` expert")
    for name in ("out", "shared_out"):
        if (out := getattr(call, name)) is not None:
            layout.expect(name, out, {"T": T, "C": C}, device, dense_from=1)
            layout.expect_no_overlap(name, out)
    if call.is_padding is not None:
        layout.check_per_row("is_padding", call.is_padding, T, device, dtypes=FLAGS)

    size = T * scratch_of(call.experts, shared, call.top_k).size
    if max(size, T * C) > _MOST_UNITS:
        raise UnsupportedError(f"`x`: {T} tokens are too many. The host's kernels suit them")
    layout.check_workspace(call.workspace, size, device, "moe.new_workspace")
    if call.workspace.data_ptr() % 8:
        raise ValueError("`workspace`: expected an address that is a multiple of 8")
    return Shape(len(call.w13), call.top_k, C, inner, shared_inner, call.w13.dtype)
