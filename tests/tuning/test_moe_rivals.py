"""`tune` for the experts: their sizes, and the batch from which the host keeps them."""

import json
import math
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gdn_decode.moe.schedules import EXPERTS
from gdn_decode.schedule import Gpu
from gdn_patch.errors import PatchError
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.measure.model import Choice
from gdn_patch.measure.moe.layer import Layer
from gdn_patch.measure.ops.moe import RECORD
from gdn_patch.tune import search, timings
from gdn_patch.tune.choose import Timing
from support.numerics import DEVICE

QWEN = {"num_experts": 256, "num_experts_per_tok": 8, "hidden_size": 2048}
QWEN |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def test_a_checkpoints_config_gives_its_layer(tmp_path):
    def layers(tp=1, text=QWEN, **whole):
        config = {"model_type": "qwen3_5_moe", "text_config": text | {"model_type": "a_text"}}
        (tmp_path / "config.json").write_text(json.dumps(config | whole))
        return RECORD.chosen_layers(Choice(VLLM, str(tmp_path), tp))

    assert layers() == [layer := Layer(model_type="a_text")]
    assert layers(4, quantization_config=FP8) == [replace(layer, inner=128, shared=128, fp8=True)]
    assert not layers(quantization_config={"quant_method": "mxfp4"})
    assert not layers(text={"hidden_size": 2560})
    with pytest.raises(PatchError, match="--tp 3"):
        layers(3)


@pytest.mark.parametrize("inner", [32, 128, 512, 2880])
@pytest.mark.parametrize("fp8", [False, True])
def test_every_size_has_candidates_that_a_table_can_hold(inner, fp8):
    found = list(RECORD.candidates(EXPERTS, Layer(inner=inner, fp8=fp8), Gpu("cuda", 90, 32)))
    assert found and not any(map(EXPERTS.fault_in, found))


def test_the_host_keeps_the_batches_that_it_wins_with_either_routing(path, monkeypatch):
    def made_up(operation, variant, layer, batch, schedules, *_):
        ours = dict.fromkeys(schedules, 10 * batch)
        return [Timing(ours, {"stock": 20 + each * batch}) for each in (10, 8)]

    (compiled := Future()).set_result(None)
    layer, stock = RECORD.layers.small[0], SimpleNamespace(host=VLLM, version="0.35.0")
    monkeypatch.setattr(timings, "time_schedules", made_up)
    monkeypatch.setattr(RECORD, "rivals", lambda *_: {"stock": "Triton"})
    monkeypatch.setattr(RECORD, "candidates", lambda *_: [])
    work = search.Search(RECORD, [EXPERTS], layer, DEVICE, stock, 1 << 30)
    work.start_compiling(lambda *_: compiled)
    assert not work.run(math.inf).dropped
    assert EXPERTS.ours_runs(layer.shape, work.gpu, "Triton") == ((8, True), (math.inf, False))
