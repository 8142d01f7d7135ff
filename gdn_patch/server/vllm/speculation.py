"""Puts a layer on one checkpoint a request under speculation, which vLLM alone refuses.

No kernel of vLLM's could take over from ours, so ours are tried first. `unpatch` leaves built
layers as they are.
"""

from typing import Any

import torch

from ..routing import kernels
from ..seam import Loaded
from . import drafts, folds, trackers
from .layer import replace_core, trial_arguments


def try_kernels(layer: Any, loaded: Loaded, half_reads: bool) -> None:
    """On a padded row."""
    trackers.install(loaded.row)  # which gives the rings their length
    token, pools, out = trial_arguments(layer)
    one, starts = (out.new_zeros(length, dtype=torch.int32) for length in (1, 2))
    arguments: tuple = (*token, *pools, out, one, starts, one, one)
    window = layer.cache_config.replayssm_buffer_len
    kernels.verify_tokens(*arguments, window=window, half_reads=half_reads)
    folds.try_on_padding(pools, half_reads)


def take_over(layer: Any, loaded: Loaded, half_reads: bool) -> None:
    layer.use_replayssm = layer.use_replayssm_trackers = True
    layer.replayssm_buffer_len = layer.cache_config.replayssm_buffer_len
    # Both lead to vLLM's CUDA kernel. `A` is only asked for its dtype and address.
    layer.enable_fused_gdn_spec_decode, layer.gdn_decode_kernel = False, "triton"
    vars(layer)["A"] = layer.A_log
    vars(layer)[drafts.CORE] = core = drafts.Core(loaded, half_reads)
    replace_core(layer, core.run)
