"""One rank's rows of vLLM's head, screened. Its answers are for the whole vocabulary."""

import importlib
from typing import Any

import torch
from torch import Tensor

from ....linear_layer import UnreadableError, require_class, require_off
from ....own_kernels import kernels
from ...core.head import Taken


def weight_of(lm_head: Any) -> Tensor:
    """Without the rows that only pad it."""
    require_class(lm_head, "ParallelLMHead", "VocabParallelEmbedding")
    require_class(lm_head.quant_method, "UnquantizedEmbeddingMethod", "UnquantizedLinearMethod")
    require_off(lm_head, ("bias",))
    require_off(lm_head.weight, ("_vllm_is_uva_offloaded",))
    weight = lm_head.weight.detach()[: lm_head.shard_indices.num_org_elements]
    if len(weight) < kernels.head.call.MOST_K:
        raise UnreadableError("the head has too few rows")
    return weight


def _of_all_ranks(values: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The best of each rank's best. Ties still go to the lower id."""
    gather = importlib.import_module("vllm.distributed").tensor_model_parallel_all_gather
    k = ids.shape[1]
    every_value, every_id = gather(torch.stack([values, ids.float()]))  # an id has 20 bits
    values, order = every_value.sort(descending=True, stable=True)
    return values[:, :k].contiguous(), every_id.gather(1, order[:, :k]).long()


class Shard:
    def __init__(self, lm_head: Any, taken: Taken):
        self.lm_head, self.is_split = lm_head, lm_head.tp_size > 1
        self.screened = kernels.ScreenedHead(
            weight_of(lm_head), drafts=bool(taken.drafted), most_tokens=taken.most_tokens
        )
        first = lm_head.shard_indices.org_vocab_start_index
        self.rows = slice(first, first + len(self.screened.weight))
        self.is_stale = False

    def follow_the_weights(self) -> None:
        """The copies stay where they are, as the drafter's graphs read them."""
        old = self.screened.weight
        if self.is_stale or self.lm_head.weight.data_ptr() != old.data_ptr():
            new = weight_of(self.lm_head)
            if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
                raise RuntimeError("the head has changed its shape, dtype or device")
            self.screened.weight, self.is_stale = new, False
            self.screened.refresh()

    def topk(self, x: Tensor, k: int, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if not self.is_split:
            return self.screened.topk(x, k, bias)
        values, ids = self.screened.topk(x, k, None if bias is None else bias[:, self.rows])
        return _of_all_ranks(values, ids + self.rows.start)

    def draft(self, x: Tensor) -> Tensor:
        ids = self.screened.draft(x)
        if not self.is_split:
            return ids
        values = torch.linalg.vecdot(self.screened.weight[ids].float(), x.float())
        return _of_all_ranks(values[:, None], ids[:, None] + self.rows.start)[1][:, 0]
