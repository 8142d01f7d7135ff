"""What a program does around the recurrence when it runs a head's whole decode step, in Triton.

A tuple of three has an entry for q, k and v. The programs of a key head all read its q and k
history, so they count themselves in `arrivals`, and the last one shifts it. Nobody waits.
"""

import triton
import triton.language as tl

from .conv import load_weights, load_window, shift_history


@triton.jit
def channels_of(
    head: tl.tensor,
    lanes: tl.tensor,
    rows: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """(channels, their masks)"""
    key_head = head // (HV // H)
    channels = key_head * K + lanes, (H + key_head) * K + lanes, 2 * H * K + head * V + rows
    return channels, (lanes < K, lanes < K, rows < V)


@triton.jit
def load_token(
    qkv_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    channels: tl.tuple,
    masks: tl.tuple,
    STRIDES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """(inputs, the conv's weights). They do not wait for the slot's number."""
    inputs: tl.tuple = ()
    weights: tl.tuple = ()
    for i in tl.static_range(3):
        inputs += (tl.load(qkv_ptr + channels[i], masks[i], other=0.0),)
        weights += (load_weights(weight_ptr, bias_ptr, channels[i], masks[i], STRIDES, WIDTH),)
    return inputs, weights


@triton.jit
def load_windows(
    history_ptr: tl.tensor,
    channels: tl.tuple,
    masks: tl.tuple,
    resumes: tl.tensor,
    inputs: tl.tuple,
    STRIDES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    windows: tl.tuple = ()
    for i in tl.static_range(3):
        mask = resumes & masks[i]
        windows += (load_window(history_ptr, channels[i], mask, inputs[i], STRIDES, WIDTH),)
    return windows


@triton.jit
def arrive(arrivals_ptr: tl.tensor, lanes: tl.tensor, SHARERS: tl.constexpr) -> tl.tensor:
    """Once q and k are computed. Lane 0 of the result says how many programs came earlier."""
    # Past this barrier the q and k history has been used, not only asked for, by every thread.
    # So the count needs no fence.
    tl.debug_barrier()
    earlier = 0 * lanes
    if SHARERS > 1:
        # One lane of a vector, as a scalar's result would be waited for at once.
        earlier = tl.atomic_add(arrivals_ptr + 0 * lanes, 1, lanes == 0, sem="relaxed")
    return earlier


@triton.jit
def shift_if_last(
    arrivals_ptr: tl.tensor,
    earlier: tl.tensor,
    history_ptr: tl.tensor,
    channels: tl.tuple,
    masks: tl.tuple,
    windows: tl.tuple,
    STRIDES: tl.constexpr,
    SHARERS: tl.constexpr,
) -> None:
    last = True
    if SHARERS > 1:
        last = tl.sum(tl.where(tl.arange(0, earlier.shape[0]) == 0, earlier, 0)) == SHARERS - 1
        tl.store(arrivals_ptr, 0, last)
    if last:
        for i in tl.static_range(2):
            shift_history(history_ptr, channels[i], masks[i], windows[i], STRIDES)


@triton.jit
def _columns_of(x: tl.tensor) -> tl.tuple:
    """[CHUNK, N] -> its N columns in order, each as [1, CHUNK]. N is a power of two."""
    CHUNK: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    columns: tl.tuple = ()
    if N == 2:
        left, right = tl.split(x)
        columns += (left[None, :], right[None, :])
    else:
        even, odd = tl.split(tl.reshape(x, (CHUNK, N // 2, 2)))
        evens, odds = _columns_of(even), _columns_of(odd)
        for i in tl.static_range(N // 2):
            columns += (evens[i], odds[i])
    return columns


@triton.jit
def as_chunks(q: tl.tensor, k: tl.tensor, K: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """Flat vectors -> (q's chunks, k's chunks). Joined, they cross between threads only once."""
    N: tl.constexpr = q.shape[0] // CHUNK
    both = tl.permute(tl.reshape(tl.join(q, k), (N, CHUNK, 2)), (1, 2, 0))
    chunks = _columns_of(tl.reshape(both, (CHUNK, 2 * N)))
    q_chunks: tl.tuple = ()
    k_chunks: tl.tuple = ()
    for i in tl.static_range((K + CHUNK - 1) // CHUNK):
        q_chunks += (chunks[i],)
        k_chunks += (chunks[N + i],)
    return q_chunks, k_chunks
