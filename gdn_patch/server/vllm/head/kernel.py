"""Draws each request's tokens from its best logits. Only a worker that uses it imports it.

The random numbers come from vLLM's own functions. So a seed gives the token that stock would, and
a request may change between the two from step to step.
"""

import triton
import triton.language as tl

from .. import host

_noisy_argmax = host.module("noise").gumbel_noised_argmax
_uniform = host.module("noise").tl_rand32


@triton.jit
def _kept(
    logits: tl.tensor, lane: tl.tensor, top_p: tl.tensor, min_p: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of logits in descending order: -inf where min-p or top-p drops one, and the probabilities."""
    best = tl.max(logits)
    shares = tl.exp(logits - best)
    is_kept = (lane == 0) | (shares >= min_p)
    shares = tl.where(is_kept, shares, 0.0)
    ahead = tl.cumsum(shares) - shares
    is_kept &= (lane == 0) | (top_p >= 1) | (ahead < top_p * tl.sum(shares))
    shares = tl.where(is_kept, shares, 0.0)
    return tl.where(is_kept, logits, -float("inf")), shares / tl.sum(shares)


@triton.jit(do_not_specialize=["k", "tokens_stride"])
def gdn_decode_sample_kernel(
    values_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    top_k_ptr: tl.tensor,
    top_p_ptr: tl.tensor,
    min_p_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    rates_ptr: tl.tensor | None,
    tokens_ptr: tl.tensor,
    sampled_ptr: tl.tensor,
    rejected_ptr: tl.tensor,
    k: tl.int32,
    tokens_stride: tl.int32,
    LANES: tl.constexpr,
    IN_FP64: tl.constexpr,
) -> None:
    """p = softmax(top_p(top_k(min_p(values / temperature))));  a draft d stands if u < p(d)

    values, ids [rows, k], best first    positions, inputs [rows]    starts [B + 1]: of the rows
    requests [B]: where each one's temperature, top_k, top_p, min_p and seed are
    tokens [B, drafts + 1]    sampled, rejected [B]: counts    rates [drafts]: made-up acceptance

    A program takes a request. Each of its rows judges the draft that is the next row's input. At
    the first that falls, or in the last row, it draws from p without that draft, and stops.
    """
    program, lane = tl.program_id(0), tl.arange(0, LANES)
    request = tl.load(requests_ptr + program)
    first, end = tl.load(starts_ptr + program), tl.load(starts_ptr + program + 1)
    temperature, seed = tl.load(temperature_ptr + request), tl.load(seeds_ptr + request)
    top_p, min_p = tl.load(top_p_ptr + request), tl.load(min_p_ptr + request)
    is_greedy = temperature == 0
    is_given = lane < tl.where(is_greedy, 1, tl.minimum(tl.load(top_k_ptr + request), k))

    row, last = first, end - 1
    while row <= last:
        ids = tl.load(ids_ptr + row * k + lane, is_given, -1)
        logits = tl.load(values_ptr + row * k + lane, is_given, -float("inf"))
        logits, p = _kept(logits / tl.where(is_greedy, 1.0, temperature), lane, top_p, min_p)
        position = tl.load(positions_ptr + row)
        draft = tl.load(inputs_ptr + row + 1, row + 1 < end, -1).to(tl.int64)
        chance = tl.sum(tl.where(ids == draft, p, 0.0))
        if rates_ptr is not None:
            chance = tl.load(rates_ptr + row - first, draft >= 0, 0.0)
        stands = (draft >= 0) & (_uniform(seed, position, False) < chance)

        logits = tl.where(ids == draft, -float("inf"), logits)
        _, won = _noisy_argmax(
            logits, ids, is_given, seed, position, temperature, False, IN_FP64, False
        )
        # NaNs may make any lane win, but every id must be a token.
        drawn = tl.max(tl.where(is_given & (lane == won), ids, -1))
        drawn = tl.where(drawn < 0, tl.load(ids_ptr + row * k), drawn)
        tl.store(tokens_ptr + program * tokens_stride + row - first, tl.where(stands, draft, drawn))
        last = tl.where(stands, last, row)
        row += 1
    tl.store(sampled_ptr + program, row - first)
    tl.store(rejected_ptr + program, end - row)
