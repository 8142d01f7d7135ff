"""The environment variables that steer gdn-decode in a server."""

import difflib
from collections.abc import Mapping

ATTENTION = "GDN_DECODE_ATTENTION"
CALIBRATE = "GDN_DECODE_CALIBRATE"
DEFERRED_WRITES = "GDN_DECODE_DEFERRED_WRITES"
DISABLE = "GDN_DECODE_DISABLE"
HALF_READS = "GDN_DECODE_HALF_READS"
HEAD = "GDN_DECODE_HEAD"
LEAN_STEP = "GDN_DECODE_LEAN_STEP"
MOE = "GDN_DECODE_MOE"
PROJECTIONS = "GDN_DECODE_PROJECTIONS"
STRICT = "GDN_DECODE_STRICT"
TUNING = "GDN_DECODE_TUNING"  # read by gdn_decode.tuning
UNREVIEWED = "GDN_DECODE_UNREVIEWED"
SWITCHES = (
    *(ATTENTION, CALIBRATE, DEFERRED_WRITES, DISABLE, HALF_READS, HEAD),
    *(LEAN_STEP, MOE, PROJECTIONS, STRICT, UNREVIEWED),
)
# Only `qualify` sets it, for its own engines: 1 tries the reviewed tier, and 0 leaves it out.
QUALIFYING = "_GDN_DECODE_QUALIFYING"
# Parsing unreviewed code takes seconds, so a server's first process tells the others what it found.
FINGERPRINTS = "_GDN_DECODE_FINGERPRINTS"

YES, NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_PREFIX = "GDN_DECODE_"

# docs/patcher.md has this table.
EFFECTS = {
    f"{DISABLE}=1": "starts a patched server as stock",
    f"{ATTENTION}=0|1": "turns paged attention off, or on for any model and GPU",
    f"{CALIBRATE}=0|1": "turns calibration off, or on in place of the figures that we ship",
    f"{DEFERRED_WRITES}=0|1": "turns deferred writes off, or on for any GPU; vLLM's flags win",
    f"{HALF_READS}=0|1": "overrides `apply --half-reads`",
    f"{HEAD}=0|1": "turns the screened head off, or on up to 32 tokens for any GPU and cache",
    f"{LEAN_STEP}=0|1": "turns the lean step and all that builds on it off, or on for any GPU",
    f"{MOE}=0|1": "turns the experts off, or on up to 16 tokens for any model and GPU",
    f"{PROJECTIONS}=0|1": "turns the fused projections off, or on up to 64 tokens for any GPU",
    f"{TUNING}=FILE": "names the tuning table",
    f"{STRICT}=1": "makes a server, `apply` and `status` fail where they would warn",
    f"{UNREVIEWED}=0": "patches only code that we have reviewed",
}


def _value(environ: Mapping[str, str], variable: str) -> str:
    return environ.get(variable, "").strip().lower()


def is_on(environ: Mapping[str, str], variable: str) -> bool:
    return _value(environ, variable) in YES


def is_off(environ: Mapping[str, str], variable: str) -> bool:
    return _value(environ, variable) in NO


def may_be_on(environ: Mapping[str, str], variable: str) -> bool:
    """For a host's variable, which may take any number for a yes."""
    return _value(environ, variable) not in ("", *NO)


def disabled(environ: Mapping[str, str]) -> bool:
    return is_on(environ, DISABLE)


def half_reads(environ: Mapping[str, str], applied: bool) -> bool:
    return is_on(environ, HALF_READS) or (applied and not is_off(environ, HALF_READS))


def ignored(environ: Mapping[str, str]) -> list[str]:
    """A warning for each variable that was meant for us, and has no effect."""
    warnings = [
        f"{name}={environ[name][:40]!r} counts as unset: it takes only 0 or 1"
        for name in SWITCHES
        if _value(environ, name) not in ("", *YES, *NO)
    ]
    # Only near misses: Kubernetes makes variables from the name of a service.
    known = [name.removeprefix(_PREFIX) for name in (*SWITCHES, TUNING)]
    for name in sorted(name.removeprefix(_PREFIX) for name in environ if name.startswith(_PREFIX)):
        if name not in known and (meant := difflib.get_close_matches(name, known, 1, 0.8)):
            warnings.append(f"{_PREFIX}{name} has no effect: did you mean {_PREFIX}{meant[0]}?")
    return warnings
