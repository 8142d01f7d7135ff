"""vLLM's table. docs/maintaining.md says how to add a release."""

from collections.abc import Mapping

from .table import Host, Piece, Replacement, Row

PACKED = "fused_recurrent_gated_delta_rule_packed_decode"
REPLAY = "fused_recurrent_gated_delta_rule_replayssm"
TOKENS = "fused_sigmoid_gating_delta_rule_update"
CONV = "causal_conv1d_update"
NORM = "fused_gdn_gated_rms_norm"

_LAYERS = "vllm.model_executor.layers"
_OLD_FLA = f"{_LAYERS}.fla.ops"
_NEW_FLA = "vllm.third_party.flash_linear_attention.ops"


def _row(since: tuple[int, int], fla: str, layer: str, first_slot: int) -> Row:
    modules = {
        "fla": f"{fla}.fused_recurrent",
        "tokens": f"{fla}.fused_sigmoid_gating",
        "layer": layer,
        "conv": f"{_LAYERS}.mamba.ops.causal_conv1d",
    }
    if since >= (0, 35):
        modules |= {
            "model": "vllm.models.qwen3_5.nvidia.model",
            "norm": "vllm.models.qwen3_5.common.fused_gdn_gated_norm",
            "replay": f"{fla}.fused_recurrent_replayssm",
        }
    return Row(since, modules, first_slot)


_ROWS = (
    _row((0, 18), _OLD_FLA, "vllm.model_executor.models.qwen3_next", first_slot=0),
    _row((0, 19), _OLD_FLA, f"{_LAYERS}.mamba.gdn_linear_attn", first_slot=0),
    _row((0, 20), _OLD_FLA, f"{_LAYERS}.mamba.gdn_linear_attn", first_slot=1),
    _row((0, 22), _OLD_FLA, f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn", first_slot=1),
    _row((0, 26), _NEW_FLA, f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn", first_slot=1),
    _row((0, 35), _NEW_FLA, f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn", first_slot=1),
)

_PACKED_PARAMETERS = (
    *("mixed_qkv", "a", "b", "A_log", "dt_bias", "scale", "initial_state", "out"),
    *("ssm_state_indices", "use_qk_l2norm_in_kernel"),
)
_PACKED_CALLERS = Piece("layer", PACKED, "callers")
_CONV_UPDATE = Piece("conv", CONV)

PACKED_DECODE = Replacement(
    "packed decode", (Piece("fla", PACKED, parameters=_PACKED_PARAMETERS), _PACKED_CALLERS)
)
# Safe because the layer runs the conv update just before, and that kernel lets no successor start
# until all earlier ones have ended. Otherwise there is a race, which no test run would show.
STATE_PREFETCH = Replacement(
    "state prefetch", (_PACKED_CALLERS, _CONV_UPDATE), PACKED_DECODE.name, forcible=False
)


def _obstacles(environ: Mapping[str, str], row: Row) -> list[str]:
    found = []
    if environ.get("VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE", "").strip() == "0":
        found.append(
            "VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE=0 turns off the path that is replaced. "
            "Unset it."
        )
    if row.since >= (0, 20) and environ.get("VLLM_ROCM_USE_AITER", "").lower() in ("1", "true"):
        found.append(
            "VLLM_ROCM_USE_AITER is on: on ROCm, vLLM 0.21 and newer can then decode with "
            "AITER's kernels instead. Measure both ways."
        )
    return found


VLLM = Host(
    package="vllm",
    title="vLLM",
    rows=_ROWS,
    replacements=(PACKED_DECODE, STATE_PREFETCH),
    patched_roles=("fla", "layer"),
    plugin_group="vllm.general_plugins",
    plugin_allowlist="VLLM_PLUGINS",
    obstacles=_obstacles,
)
