"""Lets vLLM's tensor-parallel ranks share one GPU. They sum through Gloo, so with no graphs."""

from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm
from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker


class SharingWorker(Worker):
    def init_device(self):
        self.local_rank, type(current_platform).dist_backend = 0, "gloo"  # NCCL refuses
        fused_allreduce_gemma_rms_norm.get_fi_ar_workspace = None  # it would spin on the other rank
        super().init_device()
