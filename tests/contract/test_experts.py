"""Our experts behind vLLM's expert layers, which its own loaders fill."""

import contextlib
import importlib
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

import gdn_patch
from gdn_decode import Experts, reference
from gdn_patch.measure.moe import host_layer
from gdn_patch.measure.moe.layer import Inputs, Layer
from gdn_patch.server.states import STATES
from gdn_patch.server.vllm import experts as adapter

LAYER, SMALL = Layer(4, 2, 128, 256, 256), Layer(2, 1, 128, 32, 32)
MOE = "vllm.model_executor.layers.fused_moe"


class StockError(BaseException):
    """vLLM's own kernels cannot run here."""


def checkpoint(experts, number):
    """(projection, kind, tensor)"""
    for kind, (w13, w2) in {"weight": experts[:2], "weight_scale_inv": experts[2:4]}.items():
        if w13 is not None:
            parts = zip(("gate", "up", "down"), (*w13[number].chunk(2), w2[number]), strict=True)
            yield from ((name, kind, tensor) for name, tensor in parts)


def loaded(layer, x, rank=0, ranks=1):
    """vLLM's own loaders cut this rank's share out of the weights in `x`."""
    config = host_layer.config_for(layer)
    config.device_config.device = torch.device("cpu")
    group = importlib.import_module("vllm.distributed").get_tp_group()
    with mock.patch.multiple(group, world_size=ranks, rank_in_group=rank):
        runner = host_layer.build(config, layer, None)
    routed, mlp = runner.routed_experts, runner._shared_experts._layer
    for number in range(layer.E):
        for name, kind, tensor in checkpoint(x["experts"], number):
            field = f"{'w2' if name == 'down' else 'w13'}_{kind}"
            shard = {"gate": "w1", "up": "w3", "down": "w2"}[name]
            parameter = getattr(routed, field)
            parameter.quant_method = "block"
            routed.weight_loader(parameter, tensor, field, shard, number)
    for name, kind, tensor in checkpoint(x["shared"], 0):
        linear = mlp.down_proj if name == "down" else mlp.gate_up_proj
        size = len(tensor) // ranks
        if name == "down":
            getattr(linear, kind).data.copy_(tensor.chunk(ranks, 1)[rank])
        else:
            rows = getattr(linear, kind).data.split(size)[name == "up"]
            rows.copy_(tensor.split(size)[rank])
    runner.gate.weight.data.copy_(x["router_weight"])
    mlp.expert_gate.weight.data.copy_(x["shared_gate"])
    routed._ensure_moe_quant_config_init = mock.Mock(side_effect=StockError)
    return runner, config


def call(runner, config, x, logits=None, is_padding=None):
    context = importlib.import_module("vllm.forward_context").set_forward_context
    with context(None, config, is_padding=is_padding), contextlib.suppress(StockError):
        shared = x if runner._shared_experts else None
        return runner._forward_impl(x, x if logits is None else logits, shared)
    return None


def arguments(layer, batch=2):
    inputs = Inputs(layer, "cpu")
    return inputs.weights() | {"x": inputs.tokens(batch)["x"]}


def relative_error(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


def error(found, x):
    """Of the shared and the routed part, apart."""
    shared, routed = torch.empty(2, *x["x"].shape, dtype=torch.float64)
    reference.moe_decode(**x, out=routed, shared_out=shared)
    pairs = zip(found, (shared, routed), strict=True) if x["shared"] else [(found, routed)]
    return max(relative_error(*pair) for pair in pairs)


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    monkeypatch.setenv("GDN_DECODE_MOE", "1")


def test_they_read_each_layout_rightly():
    gdn_patch.patch()
    found = {}
    for layer in (LAYER, replace(LAYER, fp8=True)):
        x = arguments(layer)
        ranks = [torch.stack(call(*loaded(layer, x, rank, 2), x["x"])) for rank in range(2)]
        found[f"two ranks, {layer}"] = error(sum(part.float() for part in ranks), x)

    oracle, x = importlib.import_module(f"{MOE}.oracle.unquantized"), arguments(LAYER)
    for name in ("TRITON", "FLASHINFER_CUTLASS", "FLASHINFER_CUTEDSL"):
        runner, config = loaded(LAYER, x)
        routed, backend = runner.routed_experts, oracle.UnquantizedMoeBackend[name]
        routed.quant_method.unquantized_backend = backend
        routed.w13_weight.data, routed.w2_weight.data = oracle.convert_to_unquantized_kernel_format(
            backend, runner.moe_config, routed.w13_weight.data, routed.w2_weight.data
        )
        found[name] = error(call(runner, config, x["x"]), x)
    with importlib.import_module("vllm.forward_context").set_forward_context(None, config):
        whole = runner(x["x"], x["x"])  # vLLM's operator, which would not run on a CPU, is left out
    exact = reference.moe_decode(**x, out=torch.empty_like(whole, dtype=torch.float64))
    found["summed"] = relative_error(whole, exact)
    mask = torch.tensor([False, True, True])
    padded = call(runner, config, x["x"], is_padding=mask)
    found["padding"] = error(padded, x | {"is_padding": mask})

    runner, config = loaded(LAYER, x)  # and then as GPT-OSS has it
    runner.gate = runner._shared_experts = None
    routed, logits = runner.routed_experts, torch.randn(2, LAYER.E)
    routed.activation = type(routed.activation).SWIGLUOAI
    routed.w13_bias, routed.w2_bias = torch.randn(LAYER.E, 512), torch.randn(LAYER.E, 128) / 8
    experts = Experts(*x["experts"][:4], routed.w13_bias, routed.w2_bias, "alternating")
    x = {"x": x["x"], "experts": experts, "top_k": 2, "router_logits": logits, "shared": None}
    found["GPT-OSS"] = error(call(runner, config, x["x"], logits), x | {"activation": "swiglu_oai"})
    assert max(found.values()) < 0.01, found


def test_a_layer_that_computes_something_else_stays_vllms():
    """Each change comes after a call that ours took, as a routing capture does."""
    gdn_patch.patch()
    layer = replace(LAYER, inner=128, shared=128, fp8=True)
    x = arguments(layer, 1)
    runner, config = loaded(layer, x)
    assert call(runner, config, x["x"])
    routed, down = runner.routed_experts, runner._shared_experts._layer.down_proj
    marlin, method = type("MarlinKernel", (), {})(), routed.quant_method
    changes = {
        "capture_fn": (runner.router, "capture_fn", print),
        "softmax": (runner.router, "renormalize", False),
        "only tensor": (runner.moe_config.moe_parallel_config, "use_ep", True),
        "ways to split": (runner.moe_config.moe_parallel_config, "dp_size", 2),
        "lora": (runner.moe_config, "is_lora_enabled", True),
        "transform": (runner, "routed_output_transform", print),
        "swiglu_limit": (routed, "swiglu_limit", 10.0),
        "on_input": (routed, "apply_router_weight_on_input", True),
        "gelu": (routed, "activation", type(routed.activation).GELU),
        "MARLIN": (method, "fp8_backend", type(method.fp8_backend).MARLIN),
        "CUTLASS": (method, "fp8_backend", type(method.fp8_backend).FLASHINFER_CUTLASS),
        "block scales": (method, "block_quant", False),
        "fp32": (down.weight_scale_inv, "data", down.weight_scale_inv.data.bfloat16()),
        "Marlin": (down.quant_method, "fp8_linear", marlin),
        "over ranks": (down, "reduce_results", True),
        "out_dtype": (runner.gate, "out_dtype", torch.float32),
        "Subclass": (runner, "__class__", type("Subclass", (type(runner),), {})),
    }
    decision = vars(runner)[adapter._DECISION]
    for word, (owner, name, value) in changes.items():
        before = getattr(owner, name)
        setattr(owner, name, value)
        assert call(runner, config, x["x"]) is None, word
        setattr(owner, name, before)
        assert word in vars(runner)[adapter._DECISION].why_not
        vars(runner)[adapter._DECISION] = decision


def test_large_steps_and_a_plugins_routing_stay_vllms():
    gdn_patch.patch()
    x = arguments(SMALL, 17)
    plain, changed = loaded(SMALL, x), loaded(SMALL, x)
    changed[0].router.select_experts = print
    assert call(*plain, x["x"][:16])
    assert not call(*plain, x["x"]) and not call(*changed, x["x"][:16])


def test_a_backend_that_the_user_chose_wins_unless_the_switch_is_set():
    def is_ours(backend):
        runner, config = loaded(SMALL, x := arguments(SMALL))
        runner.moe_config.moe_backend = backend
        return bool(call(runner, config, x["x"]))

    gdn_patch.patch()
    STATES.has_gdn_layers = True
    assert is_ours("flashinfer_cutlass")
    del os.environ["GDN_DECODE_MOE"]
    assert is_ours("auto") and is_ours("triton") and not is_ours("flashinfer_cutlass")
