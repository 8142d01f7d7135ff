"""Calibration's candidates for the models that people serve, and for GPUs that are absent."""

from gdn_decode.schedule import Gpu
from gdn_patch.measure import ops
from gdn_patch.measure.attention.layer import Layer as Attention
from gdn_patch.measure.delta_rule.layer import Layer as DeltaRule
from gdn_patch.measure.linear.layer import Layer as Linear
from gdn_patch.measure.moe.layer import Layer as Experts

ARCHES = 80, 86, 89, 90, 100, 120, 121
_27B = 5120, 16384, 6144, 17408
MODELS = {
    "0.8B": (DeltaRule(16, 16), Attention(8, 2), Linear(1024, 8192, 2048, 3584, gates=32)),
    "4B": (DeltaRule(16, 32), Attention(16, 4), Attention(16, 4, fp8=True), Linear()),
    "27B": (DeltaRule(16, 48), Attention(24, 4), Linear(*_27B), Linear(*_27B, fp8=True)),
    "35B-A3B": (
        *(DeltaRule(16, 32), Attention(16, 2), Experts(), Experts(fp8=True)),
        Linear(2048, inner=0, fp8=True),
    ),
}
_OF_THE_GDN_LAYER = "packed", "step", "tokens", "prefill", "verify", "deferred"
SERVED = ops.records([*_OF_THE_GDN_LAYER, "attention", "prefixes", "moe", "linear", "batched"])


def shortlists(gpu: Gpu, model):
    """(record, variant, layer, schedules), for all work that the hardware can do."""
    for record in SERVED:
        for layer in MODELS[model]:
            is_possible = gpu.reads_fp8 or not getattr(layer, "fp8", False)
            if type(layer) is type(record.layers.odd) and is_possible:
                for variant in record.variants:
                    if variant.name != "packed, prefetch":  # no server runs it
                        found = record.shortlist(variant, layer, gpu)
                        yield record, variant, layer, [variant.runnable(s, gpu) for s in found]
