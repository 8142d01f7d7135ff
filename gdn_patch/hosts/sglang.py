"""SGLang's table. docs/maintaining.md says how to add a release."""

from .table import Host, HostCode, Plugins, Replacement, Row, StateDtype, padding_of
from .vllm import PACKED, PACKED_PARAMETERS

ROUNDS_BETA = "round_beta_to_input_dtype"  # asked for by GigaChat4; we never round it

_CALLER = "sglang.srt.layers.attention.linear.kernels.gdn_triton"

_ROWS = tuple(
    Row(since, {"fla": f"{fla}.fused_recurrent", "layer": _CALLER}, first_slot=0)
    for since, fla in (
        ((0, 5, 12), "sglang.srt.layers.attention.fla"),
        ((0, 5, 16), "sglang.kernels.ops.attention.fla"),
    )
)

PACKED_DECODE = Replacement(
    "packed decode",
    (
        HostCode("fla", PACKED, parameters=PACKED_PARAMETERS),
        HostCode("layer", PACKED, "callers"),
        padding_of("fla", PACKED),
        HostCode("layer", "__init__", forcible=False, may_be_absent=True),  # takes ROUNDS_BETA
    ),
)

SGLANG = Host(
    package="sglang",
    title="SGLang",
    rows=_ROWS,
    replacements=(PACKED_DECODE,),
    patched_roles=("fla", "layer"),
    guard_roles=(),
    plugins=Plugins(
        "sglang.srt.plugins", "SGLANG_PLUGINS", strips_names=True, empty_allows_all=True
    ),
    invariance_switch="SGLANG_ENABLE_DETERMINISTIC_INFERENCE",
    state_dtype=StateDtype("SGLANG_MAMBA_SSM_DTYPE", default="float32"),
)
