"""All that gdn-decode puts into a host, in order. docs/adapter.md says how the parts fit.

`apply` and `status` read this list without torch, so a record names its functions as entry points
do, from the package `server`. What a feature relies on in each release is in `hosts`.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from . import settings


class Tier(enum.Enum):
    """What lets a feature into code that we have not reviewed: docs/new-releases.md."""

    SETTING = enum.auto()  # nothing but its seams: it changes public settings, or reports
    CHECKED = enum.auto()  # a comparison in the server: it leaves the cache as stock would
    REVIEWED = enum.auto()  # `qualify`: it rests on what the host's other code does not do


@dataclass(frozen=True, eq=False)
class Feature:
    name: str
    gives: str  # what a user would miss
    tier: Tier
    # By role: the function that gets that module of the host once it has run. Each runs once.
    install: Mapping[str, str] = field(default_factory=dict)
    decide: str | None = None  # gives its line in the start-up block and in `status MODEL`
    needs: str | None = None  # gives the figures that it lacks, which a calibration then measures
    requires: "Feature | None" = None
    switch: str | None = None  # the variable that turns it off
    forcible: bool = False  # only where differing code could not spoil results in silence


_DECODING, _PROMPTS, _BUSY = "faster decoding", "faster prompts", "faster large batches"
_CPU, _REPORTS = "lighter CPU load", "reports"

_LAYER = {"layer": "vllm.layer:install"}
_WARM_UP = {"worker": "vllm.startup:install_in_worker"}
_MEMORY = {"worker": "vllm.startup:install_around_memory"}
_MODEL_STATE = {"runner": "vllm.startup:install_in_runner"}
_QUALIFIED = {"arguments": "vllm.qualified:install"}

PACKED_DECODE = Feature(
    "packed decode",
    _DECODING,
    Tier.CHECKED,
    {"fla": "packed:install"},
    "core.decoding:decide_packed",
    "core.decoding:packed_needs",
    forcible=True,
)
FUSED_STEP = Feature(
    "fused step",
    _DECODING,
    Tier.CHECKED,
    _LAYER | _WARM_UP,
    "core.decoding:decide_fused",
    "core.decoding:fused_needs",
    forcible=True,
)
FUSED_NORM = Feature("fused norm", _DECODING, Tier.CHECKED)
MIXED_BATCHES = Feature(
    "speculative and mixed batches",
    _DECODING,
    Tier.CHECKED,
    {"layer": "vllm.tokens:install"},
    needs="core.decoding:mixed_needs",
    forcible=True,
)
LEAN_STEP = Feature(
    "lean step",
    _PROMPTS,
    Tier.CHECKED,
    _LAYER | _WARM_UP,
    "core.prompts:decide",
    "core.prompts:needs",
    requires=MIXED_BATCHES,  # it stands in for that kernel too
    switch=settings.LEAN_STEP,
)
LATE_TABLES = Feature(
    "late tables",
    _PROMPTS,
    Tier.REVIEWED,
    _QUALIFIED | {"layer": "vllm.engine.prefill_tables:install"},
    requires=LEAN_STEP,
    switch=settings.LEAN_STEP,
)
LARGER_GRAPHS = Feature(
    "larger graphs",
    _PROMPTS,
    Tier.SETTING,
    _MEMORY | {"model defaults": "vllm.engine.graph_sizes:install_in_config"},
    "vllm.engine.graph_sizes:decide",
    "vllm.engine.graph_sizes:needs",
    switch=settings.LEAN_STEP,
)
QUIET_ALLOCATION = Feature(
    "quiet allocation",
    _CPU,
    Tier.REVIEWED,
    _QUALIFIED | {"scheduler": "vllm.engine.allocation:install"},
    switch=settings.LEAN_STEP,
)
MERGED_STREAMS = Feature(
    "merged streams",
    _CPU,
    Tier.SETTING,
    {"frontend": "vllm.engine.output_batching:install"},
    switch=settings.LEAN_STEP,
)
REPEATED_STEPS = Feature(
    "repeated steps", _CPU, Tier.REVIEWED, _QUALIFIED | _MODEL_STATE, switch=settings.LEAN_STEP
)
DEFERRED_WRITES = Feature(
    "deferred writes",
    _BUSY,
    Tier.REVIEWED,
    _QUALIFIED | _LAYER | _MODEL_STATE | _MEMORY,
    "core.deferring:decide",
    "core.deferring:needs",
)
HALF_READS = Feature(
    "half reads",
    _BUSY,
    Tier.REVIEWED,
    decide="core.deferring:decide_half_reads",
    needs="core.deferring:half_read_needs",
    requires=DEFERRED_WRITES,
)
SPECULATION = Feature(
    "speculation with replay",
    "faster speculation",
    Tier.REVIEWED,
    {"layer": "vllm.deferring:lift_limit_on_drafts", "scheduler": "vllm.engine.sessions:install"},
    requires=DEFERRED_WRITES,
)
NEXT_REPLAY = Feature(
    "replay in Qwen3-Next",
    _BUSY,
    Tier.REVIEWED,
    {"model defaults": "vllm.qwen3_next:install"},
    requires=DEFERRED_WRITES,
)
BY_DEFAULT = Feature(
    "deferred writes by default",
    _BUSY,
    Tier.REVIEWED,
    {"arguments": "vllm.replay_flag:install"},
    requires=DEFERRED_WRITES,
)
ATTENTION = Feature(
    "paged attention",
    "faster attention",
    Tier.CHECKED,
    {
        **_LAYER,
        **_WARM_UP,
        "triton attention": "vllm.attention:install_behind_triton",
        "flash attention": "vllm.attention:install_behind_flash",
    },
    "vllm.attention:decide",
    "vllm.attention:needs",
    switch=settings.ATTENTION,
)
EXPERTS = Feature(
    "experts",
    "faster experts",
    Tier.CHECKED,
    _LAYER | {"moe runner": "vllm.experts:install"},
    "vllm.experts:decide",
    "vllm.experts:needs",
    switch=settings.MOE,
)
PROJECTIONS = Feature(
    "projections",
    "faster steps for a few users",
    Tier.CHECKED,
    {"model": "vllm.projections:install", "next model": "vllm.next_projections:install"},
    "vllm.projections:decide",
    "vllm.projections:needs",
    switch=settings.PROJECTIONS,
)
HEAD = Feature(
    "screened head",
    "faster steps for a few users",
    Tier.REVIEWED,
    _QUALIFIED | _MEMORY,
    "vllm.head.building:decide",
    "vllm.head.building:needs",
    switch=settings.HEAD,
)
CALIBRATION = Feature(
    "calibration",
    "the gain on other GPUs and models",
    Tier.SETTING,
    _LAYER | {"arguments": "vllm.calibration:allow_for_it"},
    "vllm.calibration:decide",
    switch=settings.CALIBRATE,
)
REPORT = Feature("start-up block", _REPORTS, Tier.SETTING, _LAYER | _WARM_UP)
METRICS = Feature(
    "metrics",
    _REPORTS,
    Tier.SETTING,
    {
        "arguments": "vllm.metrics:install_in_arguments",
        "frontend": "vllm.metrics:install_in_frontend",
    },
    requires=REPORT,
)

FEATURES = (
    *(PACKED_DECODE, FUSED_STEP, FUSED_NORM, MIXED_BATCHES),
    *(LEAN_STEP, LATE_TABLES, LARGER_GRAPHS, QUIET_ALLOCATION, MERGED_STREAMS, REPEATED_STEPS),
    *(DEFERRED_WRITES, HALF_READS, SPECULATION, NEXT_REPLAY, BY_DEFAULT),
    *(ATTENTION, EXPERTS, PROJECTIONS, HEAD, CALIBRATION, REPORT, METRICS),
)
