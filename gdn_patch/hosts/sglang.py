"""SGLang's table. docs/maintaining.md says how to add a release."""

from .table import Host, Piece, Replacement, Row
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
    (Piece("fla", PACKED, parameters=PACKED_PARAMETERS), Piece("layer", PACKED, "callers")),
)

SGLANG = Host(
    package="sglang",
    title="SGLang",
    rows=_ROWS,
    replacements=(PACKED_DECODE,),
    patched_roles=("fla", "layer"),
    guard_roles=(),
    plugin_group="sglang.srt.plugins",
    plugin_allowlist="SGLANG_PLUGINS",
    allowed_plugins=lambda text: [name.strip() for name in text.split(",")] if text else None,
    invariance_switch="SGLANG_ENABLE_DETERMINISTIC_INFERENCE",
    state_dtype=lambda config, environ: (
        environ.get("SGLANG_MAMBA_SSM_DTYPE") or config.get("mamba_ssm_dtype") or "float32"
    ),
    obstacles=lambda environ, row: [],
)
