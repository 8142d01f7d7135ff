"""SGLang's table. docs/maintaining.md says how to add a release."""

from dataclasses import replace

from ... import features
from ..table import Host, HostCode, Plugins, Row, StateDtype, padding_of
from ..vllm.names import PACKED, PACKED_PARAMETERS

ROUNDS_BETA = "round_beta_to_input_dtype"  # asked for by GigaChat4; we never round it

_CALLER = "sglang.srt.layers.attention.linear.kernels.gdn_triton"

PACKED_DECODE = replace(
    features.PACKED_DECODE, install={**features.PACKED_DECODE.install, "layer": "sglang:install"}
)
_RELIES_ON = {
    PACKED_DECODE: (
        HostCode("fla", PACKED, parameters=PACKED_PARAMETERS),
        HostCode("layer", PACKED, "callers"),
        padding_of("fla", PACKED),
        HostCode("layer", "__init__", forcible=False, may_be_absent=True),  # takes ROUNDS_BETA
    )
}
_ROWS = tuple(
    Row(since, {"fla": f"{fla}.fused_recurrent", "layer": _CALLER}, 0, _RELIES_ON)
    for since, fla in (
        ((0, 5, 12), "sglang.srt.layers.attention.fla"),
        ((0, 5, 16), "sglang.kernels.ops.attention.fla"),
    )
)

SGLANG = Host(
    package="sglang",
    title="SGLang",
    rows=_ROWS,
    features=(PACKED_DECODE,),
    essential_roles=("fla", "layer"),
    plugins=Plugins(
        "sglang.srt.plugins", "SGLANG_PLUGINS", strips_names=True, empty_allows_all=True
    ),
    invariance_switch="SGLANG_ENABLE_DETERMINISTIC_INFERENCE",
    state_dtype=StateDtype("SGLANG_MAMBA_SSM_DTYPE", default="float32"),
)
