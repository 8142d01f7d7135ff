"""SGLang's table. docs/maintaining.md says how to add a release."""

from .table import Host, HostCode, Plugins, Replacement, Row, StateDtype
from .vllm import PACKED, PACKED_PARAMETERS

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
    (HostCode("fla", PACKED, parameters=PACKED_PARAMETERS), HostCode("layer", PACKED, "callers")),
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
