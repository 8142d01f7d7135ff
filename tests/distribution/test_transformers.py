"""The staged layer in tiny random models of transformers' real classes."""

import pytest
import torch
import transformers
from packaging.version import Version

import kernels
from support.numerics import DEVICE
from support.tables import TINY_MODEL

NAME = "fused_recurrent_gated_delta_rule"
MODELS = {
    "Qwen3.5": ("Qwen3_5ForCausalLM", "Qwen3_5TextConfig", {}),
    "Qwen3-Next": ("Qwen3NextForCausalLM", "Qwen3NextConfig", {"mlp_only_layers": [0, 1]}),
}

recent = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="needs transformers 5.27"
)


def kernelize(model, mapping):
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE)


@pytest.fixture(params=MODELS)
def model(request):
    model_class, config_class, more = MODELS[request.param]
    torch.manual_seed(0)
    config = getattr(transformers, config_class)(**TINY_MODEL, **more)
    model = getattr(transformers, model_class)(config).to(DEVICE).eval()
    with torch.no_grad():  # a long memory, so that a bad state shows
        model.model.layers[0].linear_attn.A_log.fill_(-3)
    yield model
    kernelize(model, {})  # some releases swap the function for all models at once


@pytest.fixture
def calls(staged, monkeypatch):
    """Grows with each call of the staged kernel."""
    module, seen = kernels.get_local_kernel(staged).recurrent, []
    launcher = module.launcher
    monkeypatch.setattr(module, "launcher", lambda *x: (seen.append(1), launcher(*x)))
    return seen


def generate(model, rows, **options):
    prompt = torch.arange(32, device=DEVICE).repeat(rows, 1).roll(5, 1)
    prompt[1:] = prompt[1:].flip(1)
    options |= {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    found = model.generate(prompt, max_new_tokens=12, **options)
    return found.sequences, torch.stack(found.logits)


@pytest.mark.parametrize(
    "lookup", [None, pytest.param(3, marks=recent)], ids=["greedy", "prompt lookup"]
)
def test_generate_gives_the_stock_tokens(model, staged, calls, lookup):
    rows = 1 if lookup else 2
    tokens, logits = generate(model, rows)
    assert not calls and len(tokens[0, -12:].unique()) > 3
    kernelize(model, {NAME: {DEVICE: kernels.LocalLayerRepository(staged, layer_name=NAME)}})
    ours, our_logits = generate(model, rows, prompt_lookup_num_tokens=lookup)
    assert torch.equal(ours, tokens) and (our_logits - logits).abs().max() < 1e-3
    assert len(calls) > 11 if lookup else len(calls) == 11  # more, as drafts are rolled back


@recent
def test_kernel_config(model, staged, calls, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path)
    stock = generate(model, 1)[0]
    # The model loads onto the CPU, for which transformers takes no kernels.
    monkeypatch.setattr(transformers.utils.kernel_config, "KERNELS_SUPPORTED_DEVICE_TYPES", ["cpu"])
    monkeypatch.setenv("LOCAL_KERNELS", f"someone/gdn-decode={staged}")
    entry = f"someone/gdn-decode:{NAME}", {"version": 1, "trust_remote_code": True}
    config = transformers.KernelConfig({NAME: entry}, inherit_mapping=False)
    loaded = type(model).from_pretrained(tmp_path, use_kernels=True, kernel_config=config)
    assert torch.equal(generate(loaded.to(DEVICE), 1)[0], stock) and len(calls) == 11
