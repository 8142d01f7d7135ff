"""The environment variables that steer gdn-decode in a server."""

from collections.abc import Mapping

ATTENTION = "GDN_DECODE_ATTENTION"
DEFERRED_WRITES = "GDN_DECODE_DEFERRED_WRITES"
DISABLE = "GDN_DECODE_DISABLE"
HALF_READS = "GDN_DECODE_HALF_READS"
LEAN_STEP = "GDN_DECODE_LEAN_STEP"
MOE = "GDN_DECODE_MOE"
STRICT = "GDN_DECODE_STRICT"

NO = ("", "0", "false", "no", "off")

# docs/patcher.md has this table.
EFFECTS = {
    f"{DISABLE}=1": "starts a patched server as stock",
    f"{ATTENTION}=0|1": "turns paged attention off, or on for any model and GPU",
    f"{DEFERRED_WRITES}=0|1": "turns deferred writes off, or on for any GPU; vLLM's flags win",
    f"{HALF_READS}=0|1": "overrides `apply --half-reads`",
    f"{LEAN_STEP}=0|1": "turns the lean step and all that builds on it off, or on for any GPU",
    f"{MOE}=0|1": "turns the experts off, or on up to 16 tokens for any model and GPU",
    "GDN_DECODE_TUNING=FILE": "names the tuning table",  # read by gdn_decode.tuning
    f"{STRICT}=1": "makes a server, `apply` and `status` fail where they would warn",
}


def is_on(environ: Mapping[str, str], variable: str) -> bool:
    return environ.get(variable, "").strip().lower() not in NO


def is_off(environ: Mapping[str, str], variable: str) -> bool:
    return bool(environ.get(variable, "").strip()) and not is_on(environ, variable)


def disabled(environ: Mapping[str, str]) -> bool:
    return is_on(environ, DISABLE)


def half_reads(environ: Mapping[str, str], applied: bool) -> bool:
    """Half reads change rounding, so only a clear yes turns them on."""
    value = environ.get(HALF_READS, "").strip().lower()
    return value in ("1", "true", "yes", "on") if value else applied
