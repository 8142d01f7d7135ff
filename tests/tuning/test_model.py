"""What `tune` and `bench` make of a model's name."""

import json
import sys

import huggingface_hub
import pytest

from gdn_patch.errors import PatchError
from gdn_patch.hosts import HOSTS
from gdn_patch.measure.attention import layer as attention
from gdn_patch.measure.delta_rule import layer
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.measure.model import Choice
from gdn_patch.measure.moe import layer as moe
from support.envs import NO_GPU, ROOT, run
from support.numerics import BF16, FP16, FP32
from support.tables import QWEN_4B

VLLM, TEXT = HOSTS["vllm"], QWEN_4B["text_config"]


def chosen_layers(model, tp, heads, host):
    return layer.chosen_layers(Choice(host, model, tp, heads))


@pytest.fixture
def folder(tmp_path):
    text = json.dumps(QWEN_4B, indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
    return tmp_path


def test_a_folder_a_file_and_a_hub_id_give_one_ranks_layer(folder, monkeypatch):
    hub = {("Qwen/Qwen3.5-4B", "config.json"): folder / "config.json"}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *asked: hub[asked])
    for model in (folder, folder / "config.json", "Qwen/Qwen3.5-4B"):
        assert chosen_layers(str(model), 4, [], VLLM) == [Layer(4, 8, hidden=2560)]
    assert chosen_layers(None, 8, ["16,48"], VLLM) == [Layer(2, 6)]


def test_sizes_and_quantisation_are_found_wherever_a_checkpoint_has_them(folder):
    def layers(operation, **changes):
        (folder / "config.json").write_text(json.dumps(TEXT | sizes | changes))
        return operation.chosen_layers(Choice(VLLM, str(folder)))

    sizes = {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
    assert layers(moe)[0].E == 8 and not layers(attention)[0].fp8
    assert layers(attention, quantization_config={"kv_cache_scheme": {"num_bits": 8}})[0].fp8
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert not layers(moe)


def test_the_state_has_the_dtype_that_the_host_would_give_it(folder, monkeypatch):
    (folder / "config.json").write_text(json.dumps(TEXT | {"model_type": "qwen3_next"}))

    def state(host):
        return chosen_layers(str(folder), 1, [], HOSTS[host])[0].state_dtype

    assert (state("vllm"), state("sglang")) == (BF16, FP32)
    monkeypatch.setenv("SGLANG_MAMBA_SSM_DTYPE", "float16")
    assert state("sglang") == FP16


@pytest.mark.parametrize(
    ("architecture", "dtype", "state"),
    [
        ("Qwen3_5MoeForConditionalGeneration", "bfloat16", FP32),
        ("MiniCPMV4_6ForConditionalGeneration", "bfloat16", BF16),
        ("MiniCPMV4_6ForConditionalGeneration", "float32", BF16),
        ("Qwen3NextForCausalLM", "float16", FP16),
    ],
)
def test_vllm_reads_the_states_dtype_only_for_some_architectures(
    folder, architecture, dtype, state
):
    text = TEXT | {"model_type": "qwen3_5_text", "dtype": dtype}
    config = {"architectures": [architecture], "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    assert chosen_layers(str(folder), 1, [], VLLM)[0].state_dtype == state


@pytest.mark.parametrize(
    ("start", "size"), [(b"GGUF", 16 << 30), (b"[" * 100_000, 100_000)], ids=["weights", "deep"]
)
def test_a_file_that_is_no_config_is_refused_at_once(tmp_path, start, size):
    with (path := tmp_path / "model").open("wb") as file:
        file.write(start)
        file.truncate(size)
    with pytest.raises(PatchError, match="not a model's config"):
        chosen_layers(str(path), 1, [], VLLM)
    path.unlink()


@pytest.mark.parametrize(
    ("config", "tp", "heads", "said"),
    [
        ({"model_type": "llama"}, 1, [], "no Gated DeltaNet layers"),
        (TEXT | {"hidden_size": None}, 1, [], "needs a positive integer hidden_size"),
        ([1], 1, [], "not a model's config"),
        (TEXT | {"linear_key_head_dim": 512}, 1, [], "at most 256"),
        (TEXT, 3, [], "--tp 3 does not divide"),
        (TEXT, 1, ["16,32"], "not both"),
    ],
)
def test_a_bad_model(folder, config, tp, heads, said):
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(PatchError, match=said):
        chosen_layers(str(folder), tp, heads, VLLM)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [([], "Name a model"), (["no/model"], "not on this disk"), (["--heads=2,6"], "needs a GPU")],
)
def test_tune_says_what_it_lacks_and_writes_nothing(tmp_path, arguments, said):
    variables = {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(tmp_path), **NO_GPU}
    command = sys.executable, ROOT / "apply_kernel.py", "tune", *arguments
    assert said in run(*command, expect=1, **variables).output
    assert not (tmp_path / "gdn-decode").exists()
