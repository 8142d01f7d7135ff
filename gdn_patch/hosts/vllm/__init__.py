"""vLLM's table. docs/maintaining.md says how to add a release."""

from ...features import FEATURES
from ..table import Host, Obstacle, Plugins, StateDtype
from . import v0_18, v0_35, v0_36

PACKED_SWITCH = "VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE"
VERIFY_SWITCH = "VLLM_GDN_DECODE_KERNEL"

AITER = Obstacle(
    "VLLM_ROCM_USE_AITER",
    "(?i)1|true",
    "VLLM_ROCM_USE_AITER is on: on ROCm, vLLM 0.21 and newer can then decode with "
    "AITER's kernels instead. Measure both ways.",
    since=(0, 20),
)
_NOT_PACKED = Obstacle(
    PACKED_SWITCH, r"\s*0\s*", f"{PACKED_SWITCH}=0 turns off the path that is replaced. Unset it."
)
_CUDA_SPECULATION = Obstacle(
    VERIFY_SWITCH,
    r"(?i)\s*(cuda)?\s*",
    "For Qwen3.5, purely speculative steps run vLLM's own CUDA kernel, not ours, unless "
    f"deferred writes are on or you set {VERIFY_SWITCH}=triton.",
)

VLLM = Host(
    package="vllm",
    title="vLLM",
    rows=(*v0_18.ROWS, v0_35.ROW, v0_36.ROW),
    features=FEATURES,
    essential_roles=("fla", "layer"),
    plugins=Plugins("vllm.general_plugins", "VLLM_PLUGINS"),
    invariance_switch="VLLM_BATCH_INVARIANT",
    state_dtype=StateDtype(config_read_for="(?i)qwen(3_5|4_?exp)"),
    obstacles=(_NOT_PACKED, AITER),
    detours=(_CUDA_SPECULATION,),
)
