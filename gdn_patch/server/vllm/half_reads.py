"""Half reads in vLLM. Between flushes a slot is split, and only our kernel may read it.

vLLM 0.35 would read such a slot in three cases:
- A one-token chunk of a prompt runs as a decode, and the next chunk's prefill reads the slot.
  Those rows are made to flush.
- Streaming input takes a request from decode back to prefill. Such requests are refused.
- With priority scheduling and prefix caching, a step can be cancelled after its block was
  hashed, so the block is cached unflushed. That set-up is refused.

Nor can vLLM's kernel take over from ours, so ours are tried when a layer is built.
None of this concerns speculation, whose slots are folded before any other reader (trackers.py).

The choice is made per layer when it is built, and `unpatch` leaves built layers as they are.
"""

import functools
import importlib
import logging
import os
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import settings
from ...hosts import vllm
from ...hosts.table import Row
from .. import plugins, rebind
from ..fallback import say_once
from ..rebind import Function
from ..routing import kernels
from ..seam import Loaded
from .layer import methods, replace_method, trial_arguments

_REMEDY = "or start the server with GDN_DECODE_HALF_READS=0."
_MASK = "_gdn_decode_in_prompt"  # int8 [requests], on an engine's model state and its layers
_BLOCK = 128


@triton.jit(do_not_specialize=["indices_ptr", "indices_stride", "rows", "slots"])
def gdn_flush_prompt_rows_kernel(
    in_prompt_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    flush_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    indices_stride: tl.int64,
    rows: tl.int32,
    slots: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Where in_prompt[row]: flush[row] = 1 and counts[indices[row]] = 0, over vLLM's plan."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    marked = tl.load(in_prompt_ptr + row, row < rows, other=0) != 0
    slot = tl.load(indices_ptr + row * indices_stride, marked, other=0)
    marked &= (slot > 0) & (slot < slots)
    tl.store(flush_ptr + row, 1, marked)
    tl.store(counts_ptr + slot, 0, marked)


def _flush_prompt_rows(in_prompt: Tensor, indices: Tensor, flush: Tensor, counts: Tensor) -> None:
    rows = min(len(indices), len(in_prompt))
    gdn_flush_prompt_rows_kernel[(triton.cdiv(rows, _BLOCK),)](
        in_prompt, indices, flush, counts, indices.stride(0), rows, len(counts), _BLOCK
    )


def _decode(
    plan: Function,
    layer: Any,
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    indices: Tensor,
    out: Tensor,
    metadata: Any,
) -> None:
    """In place of the layer's `_replayssm_decode`."""
    position, flush = metadata.write_pos_d, metadata.is_flush_d
    if layer._plans_replayssm_decode:
        counts = layer._replayssm_ring_start
        blocks = metadata.replayssm_seq_lens_d, metadata.replayssm_align_block_size
        plan(counts, indices, position, flush, layer.replayssm_buffer_len, *blocks)
        _flush_prompt_rows(vars(layer)[_MASK], indices, flush, counts)
    token: tuple = (mixed_qkv, a, b, layer.A_log, layer.dt_bias, layer.head_k_dim**-0.5)
    arguments: tuple = (*token, *layer.kv_cache[1:], out, indices, position, flush, True)
    kernels.fused_recurrent_gated_delta_rule_replayssm(*arguments, half_reads=True)


def _try_kernels(layer: Any) -> None:
    """On a padded row."""
    token, pools, out = trial_arguments(layer)
    number, flag = out.new_zeros(1, dtype=torch.int32), out.new_zeros(1, dtype=torch.int8)
    _flush_prompt_rows(flag, number, flag, number)
    arguments: tuple = (*token, *pools, out[:, None], number, number, flag, True)
    kernels.fused_recurrent_gated_delta_rule_replayssm(*arguments, half_reads=True)


class _PromptRows:
    """Keeps one engine's mask current. It has a fixed address, as CUDA graphs read it."""

    def __init__(self, state: Any):
        self.mask = torch.zeros(state.max_num_reqs, dtype=torch.int8, device=state.device)
        self.is_clear = True
        for layer in state.vllm_config.compilation_config.static_forward_context.values():
            if _MASK in vars(layer):
                vars(layer)[_MASK] = self.mask

    def update(self, batch: Any) -> None:
        marked = batch.is_prefilling_np & (batch.num_scheduled_tokens == 1)
        if not self.is_clear:
            self.mask.zero_()
        self.is_clear = not marked.any()
        if not self.is_clear:
            staged = torch.tensor(marked, dtype=torch.int8)
            staged = staged.pin_memory() if self.mask.is_cuda else staged  # or the copy would wait
            self.mask[: len(marked)].copy_(staged, non_blocking=True)


def _watching_batches(stock: Function) -> Function:
    def prepare_attn(self: Any, input_batch: Any, *arguments: Any, **named: Any) -> Any:
        if _MASK not in vars(self):
            vars(self)[_MASK] = _PromptRows(self)
        vars(self)[_MASK].update(input_batch)
        return stock(self, input_batch, *arguments, **named)

    return prepare_attn


def why_unfit(config: Any) -> str | None:
    model, cache = config.model_config, config.cache_config
    key_size = getattr(model.hf_text_config, "linear_key_head_dim", None)
    state = cache.mamba_ssm_cache_dtype
    state = cache.mamba_cache_dtype if state == "auto" else state
    if (model.dtype, getattr(torch, state, None), key_size) != kernels.replay.HALF_READS_NEEDS:
        return "they need a bfloat16 model with a float32 state and keys of 128"
    return None


def _why_not(config: Any) -> str | None:
    """From vLLM's config alone, so that the frontend and each worker agree."""
    parallel = config.parallel_config
    if not config.cache_config.use_replayssm:
        return "they need vLLM's --use-replayssm"
    if why := why_unfit(config):
        return why
    if config.scheduler_config.scheduler_cls or parallel.worker_cls != vllm.WORKER:
        return "a scheduler or worker of another class could read a split slot"
    if (
        parallel.nnodes > 1
        or parallel.distributed_executor_backend not in ("uni", "mp")
        or parallel.data_parallel_master_ip != "127.0.0.1"
        or settings.is_on(os.environ, "VLLM_USE_RUST_FRONTEND")
    ):
        return "they need one node and the Python frontend, since others may not be patched"
    return None


def layer_init(namespace: dict[str, Any], row: Row, stock: Function) -> Function:
    def init(self: Any, *arguments: Any, **named: Any) -> None:
        stock(self, *arguments, **named)
        config = self.vllm_config
        if config.use_replayssm_trackers:
            return None
        if why := _why_not(config):
            return say_once(vllm.VLLM, f"runs without half reads: {why}", logging.WARNING)
        readers = methods(self, vllm.CORE, vllm.DECODE, vllm.REPLAY_STEP)
        readers |= {name: namespace[name] for name in (vllm.REPLAY, vllm.PLANNER)}
        if plugins.changed(vllm.VLLM, vllm.HALF_READS, readers):
            return None
        if config.scheduler_config.policy != "fcfs" and config.cache_config.enable_prefix_caching:
            raise ValueError(
                "gdn-decode's half reads cannot run with both priority scheduling and prefix "
                f"caching, which could cache an unfinished state. Turn one off, {_REMEDY}"
            )
        try:
            _try_kernels(self)
        except Exception as error:
            raise RuntimeError(
                f"gdn-decode's half reads cannot run on this GPU ({error}). "
                f"Run its `tune`, {_REMEDY}"
            ) from error
        state_class = importlib.import_module(row.modules["model state"]).MambaHybridModelState
        rebind.for_good(state_class, "prepare_attn", _watching_batches)
        vars(self)[_MASK] = None
        self._replayssm_decode = functools.partial(_decode, namespace[vllm.PLANNER], self)
        say_once(vllm.VLLM, "runs with half reads")

    return init


def attach(layer: Loaded) -> None:
    replace_method(layer, "__init__", functools.partial(layer_init, layer.namespace, layer.row))


def refuse_streaming_input(frontend: Loaded) -> None:
    namespace = frontend.namespace

    def wrap(stock: Function) -> Function:
        def check(engine: Any) -> None:
            stock(engine)
            if not (engine.vllm_config.use_replayssm_trackers or _why_not(engine.vllm_config)):
                raise namespace["VLLMValidationError"](
                    "gdn-decode's half reads cannot serve streaming input. Send each prompt "
                    f"whole, {_REMEDY}"
                )

        return check

    engine_class = rebind.class_with(namespace, vllm.STREAMING_CHECK)
    rebind.method(namespace, engine_class, vllm.STREAMING_CHECK, wrap)
