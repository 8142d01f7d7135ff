"""The rings of deferred writes, in Triton. Entries are loaded newest first.

A slot holds a checkpoint S0. Each token since then is an entry (d, k, g), and the true state is

    S = G S0 + sum_j w_j d_j k_j^T      G = exp(sum of g)      w_j = exp(sum of g after j)

An entry has one of two forms, which the sign of its g tells apart:
- Plain, as in vLLM: the delta, the normalised key and the log decay.
- Scaled, so that fp16 rings have fp32's range: d and k each sum to about 128 in magnitude, and g
  is positive. Its lowest byte, as a signed number, is the power of two that d k^T lacks.
"""

import triton
import triton.language as tl

FASTEST_DECAY = tl.constexpr(-128.0)  # exp gives 0 for it, and sums of such still resolve 1e-4
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # whose bf16 products are wrong


@triton.jit
def place(entries: tl.tensor, circle: tl.tuple | None) -> tl.tensor:
    """`circle` is (start, length) for a ring that wraps around."""
    if circle is not None:
        entries += circle[0]
        entries = tl.where(entries < circle[1], entries, entries - circle[1])
    return entries


@triton.jit
def load_entries(
    ring_ptr: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    circle: tl.tuple | None = None,
) -> tl.tensor:
    """[RING, columns] of a ring of [length, WIDTH] that holds `count` entries; zero past them."""
    entries = count - 1 - tl.arange(0, RING)[:, None]
    mask = (entries >= 0) & (columns < WIDTH)
    return tl.load(ring_ptr + place(entries, circle) * WIDTH + columns, mask, other=0.0)


@triton.jit
def load_decays(
    ring_ptr: tl.tensor, count: tl.tensor, RING: tl.constexpr, circle: tl.tuple | None = None
) -> tl.tuple:
    """Each entry's own g, and that of the entry after it."""
    entries = count - 1 - tl.arange(0, RING)
    own = tl.load(ring_ptr + place(entries, circle), entries >= 0, other=0.0)
    has_next = (entries >= 0) & (entries + 1 < count)
    return own, tl.load(ring_ptr + place(entries + 1, circle), has_next, other=0.0)


@triton.jit
def weights(decays: tl.tuple) -> tl.tuple:
    """(G, w [RING, 1]): how far the checkpoint and each entry have decayed.

    No sum is a difference of sums, which would cancel after a fast decay.
    """
    own, following = decays
    return tl.exp(tl.sum(own)), tl.exp(tl.cumsum(following, 0))[:, None]


@triton.jit
def power_of_2(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def scaled_weights(decays: tl.tuple, count: tl.tensor) -> tl.tuple:
    """As `weights`, for entries of either form. w includes the scale, and is 0 past `count`."""
    G, w = weights((-tl.abs(decays[0]), -tl.abs(decays[1])))
    bits = decays[0].to(tl.int32, bitcast=True)
    scale = power_of_2(tl.where(bits < 0, 0, bits << 24 >> 24))
    return G, w * tl.where(tl.arange(0, bits.shape[0]) < count, scale, 0.0)[:, None]


@triton.jit
def excess(magnitude: tl.tensor, POWER: tl.constexpr = 7) -> tl.tensor:
    """The power of two by which a magnitude exceeds 2^POWER. The default suits a ring's sums."""
    return tl.maximum((magnitude.to(tl.int32, bitcast=True) >> 23 & 0xFF) - (127 + POWER), -126)


@triton.jit
def scaled_decay(g: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """The number nearest to -g whose lowest byte is `exponent`."""
    byte = exponent & 0xFF
    rest = tl.maximum(tl.abs(g).to(tl.int32, bitcast=True) - byte + 128, 0) & -256
    return (rest | byte).to(tl.float32, bitcast=True)


@triton.jit
def _parts(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    high = x.to(dtype)
    return high, (x - high.to(tl.float32)).to(dtype)


@triton.jit
def exact_dot(x: tl.tensor, y: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """A matrix product that adds no rounding to speak of. PRECISION is the GPU's way for fp32."""
    if x.dtype == tl.float16 and y.dtype == tl.float32:
        high, low = _parts(y, tl.float16)
        product = tl.dot(x, high, tl.dot(x, low))
    elif x.dtype == tl.float32 and y.dtype == tl.float16:
        high, low = _parts(x, tl.float16)
        product = tl.dot(high, y, tl.dot(low, y))
    elif x.dtype == tl.float32 or y.dtype == tl.float32 or _INTERPRETED:
        product = tl.dot(x.to(tl.float32), y.to(tl.float32), input_precision=PRECISION)
    else:
        product = tl.dot(x, y)
    return product


@triton.jit
def wide_dot(x: tl.tensor, y: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + x y, to at least 16 bits. Unlike `exact_dot` it keeps fp32's range."""
    if _INTERPRETED or (x.dtype == tl.float32 and y.dtype == tl.float32):
        total = tl.dot(x.to(tl.float32), y.to(tl.float32), total, input_precision=PRECISION)
    elif x.dtype == y.dtype:
        total = tl.dot(x, y, total)
    else:
        x_high, x_low = _parts(x.to(tl.float32), tl.bfloat16)
        y_high, y_low = _parts(y.to(tl.float32), tl.bfloat16)
        if x.dtype != tl.bfloat16:
            total = tl.dot(x_low, y_high, total)
        if y.dtype != tl.bfloat16:
            total = tl.dot(x_high, y_low, total)
        total = tl.dot(x_high, y_high, total)
    return total


@triton.jit
def append_key_and_decay(
    rings: tl.tuple,
    position: tl.tensor,
    writes: tl.tuple,
    k: tl.tuple,
    k_factor: tl.tensor,
    g: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Others read only the entries before `position`, so no other program can see this write."""
    _, k_ring_ptr, g_ring_ptr = rings
    _, writes_key, writes_decay = writes
    CHUNK: tl.constexpr = k[0].shape[0]
    if writes_key:
        for i in tl.static_range(len(k)):
            columns = i * CHUNK + tl.arange(0, CHUNK)
            tl.store(
                k_ring_ptr + position * K + columns, k[i].to(tl.float32) * k_factor, columns < K
            )
    tl.store(g_ring_ptr + position, g, writes_decay)
