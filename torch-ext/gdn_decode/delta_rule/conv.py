"""The causal conv update, in Triton. Each channel has its own taps and history."""

import triton
import triton.language as tl


@triton.jit
def load_weights(
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    channels: tl.tensor,
    mask: tl.tensor,
    STRIDES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """(taps, bias). STRIDES is (channel, tap)."""
    taps: tl.tuple = ()
    for i in tl.static_range(WIDTH):
        taps += (tl.load(weight_ptr + channels * STRIDES[0] + i * STRIDES[1], mask, other=0.0),)
    if bias_ptr is None:
        bias = tl.zeros(channels.shape, tl.float32)
    else:
        bias = tl.load(bias_ptr + channels, mask, other=0.0)
    return taps, bias


@triton.jit
def load_window(
    history_ptr: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    new: tl.tensor,
    STRIDES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """The history, oldest first, and then the new input."""
    window: tl.tuple = ()
    for i in tl.static_range(WIDTH - 1):
        window += (tl.load(history_ptr + channels * STRIDES[0] + i * STRIDES[1], mask, other=0.0),)
    window += (new,)
    return window


@triton.jit
def convolve(window: tl.tuple, weights: tl.tuple) -> tl.tensor:
    """SiLU(bias + sum of tap * input), in fp32."""
    taps, bias = weights
    total = bias.to(tl.float32)
    for i in tl.static_range(len(window)):
        total = tl.fma(taps[i].to(tl.float32), window[i].to(tl.float32), total)
    return total * tl.sigmoid(total)


@triton.jit
def shift_history(
    history_ptr: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    window: tl.tuple,
    STRIDES: tl.constexpr,
) -> None:
    for i in tl.static_range(len(window) - 1):
        tl.store(history_ptr + channels * STRIDES[0] + i * STRIDES[1], window[i + 1], mask)
