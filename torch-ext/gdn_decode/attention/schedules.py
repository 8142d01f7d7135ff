"""Attention's variants, one for each class of query counts, and their schedules."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..schedule import Gpu, Variant, launch_options, padded
from ..tuning import Ranges, always

if TYPE_CHECKING:
    import torch

FEW_QUERIES = 16  # a request with more is a prompt, whose keys are not split
LONG_PROMPT = 512  # queries, from which a step is judged apart from those with short ones
SPLIT_ROWS = 16  # of a tile whose keys are split: scratch is sized for it


class Shape(NamedTuple):
    HQ: int
    H: int
    D: int
    cache_dtype: "torch.dtype"
    window: int = 0  # none

    def __str__(self) -> str:
        return str(key_of("", self, ""))


class Key(NamedTuple):
    gpu: str
    HQ: int
    H: int
    D: int
    cache: str  # "bfloat16"
    window: int
    kernel: str

    def __str__(self) -> str:
        window = f" and a window of {self.window}" if self.window else ""
        return f"{self.HQ},{self.H} attention heads of {self.D} with {self.cache} cache{window}"

    @property
    def main(self) -> "Key":
        return self._replace(kernel=ONE.name)

    def distance(self, other: "Key") -> float:
        """The head size and the cache's dtype decide what fits in shared memory."""
        if (self.D, self.cache.removeprefix("b")) != (other.D, other.cache.removeprefix("b")):
            return math.inf
        groups = abs(math.log(self.HQ * other.H / (self.H * other.HQ)))
        return 2 * groups + abs(math.log(self.H / other.H))


def key_of(kernel: str, shape: Shape, gpu: str) -> Key:
    cache = str(shape.cache_dtype).removeprefix("torch.")
    return Key(gpu, shape.HQ, shape.H, shape.D, cache, shape.window, kernel)


class Schedule(NamedTuple):
    rows: int  # (query, head) pairs in a program's tile
    keys: int  # per product
    warps: int
    stages: int  # of the pipeline that loads keys
    programs: int = 0  # among which a batch's keys are shared out; 0 for prompts
    dependent_launch: bool = False

    @property
    def family(self) -> tuple[int, ...]:
        return self.rows, self.keys, self.warps

    @property
    def constants(self) -> dict[str, Any]:
        """As the kernels name them."""
        sizes = dict(ROWS=self.rows, KEYS=self.keys, STAGES=self.stages)
        return sizes | dict(DEPENDENT_LAUNCH=self.dependent_launch)

    @property
    def compiler_options(self) -> dict[str, Any]:
        return launch_options(self.warps, self.dependent_launch, None) | {"num_stages": self.stages}


@dataclass(eq=False)
class AttentionVariant(Variant[Shape, Schedule]):
    """Its ranges count requests."""

    key_type = Key
    schedule_type = Schedule
    choices: ClassVar[Mapping[str, Container[object]]] = {
        "rows": (16, 32, 64, 128),
        "keys": (16, 32, 64, 128),
        "warps": (2, 4, 8),
        "stages": range(1, 10),
        "programs": range(4097),
        "dependent_launch": (False, True),
    }

    most_queries: float = math.inf

    def key(self, shape: Shape, gpu: Gpu) -> Key:
        return key_of(self.name, shape, gpu.name)

    def suits(self, schedule: Schedule) -> bool:
        return bool(schedule.programs) == (self.most_queries <= FEW_QUERIES)

    def fault_in(self, schedule: Schedule) -> str | None:
        if not self.suits(schedule):
            return f"programs is {schedule.programs!r}"
        if schedule.programs and schedule.rows != SPLIT_ROWS:
            return f"rows is {schedule.rows!r}"
        return super().fault_in(schedule)

    def schedules(self, shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
        """A call runs two variants, and a schedule that is being tried is for one of them."""
        tried = gpu.held and self.suits(gpu.held)
        return super().schedules(shape, gpu if tried else gpu._replace(held=None))


def wave(gpu: Gpu) -> int:
    """Programs that run at once, one to a processor. A few stay free, as shares are rounded up."""
    return max(gpu.processors // 8, 1) * 8


def _few_queries(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    if gpu.interpreted:
        return always(Schedule(16, 64, 4, 1, programs=8))
    if gpu.backend == "cuda" and shape.cache_dtype.itemsize < 4:
        return always(Schedule(16, 32, 4, 5, programs=2 * wave(gpu), dependent_launch=True))
    return always(Schedule(16, 16, 4, 1, programs=2 * wave(gpu), dependent_launch=True))


def _prompts(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    if gpu.interpreted:
        return always(Schedule(128, 64, 4, 1))
    if gpu.backend == "cuda" and shape.cache_dtype.itemsize < 4:
        keys, warps = (16, 8) if padded(shape.D) > 128 else (64, 4)  # 4 warps would spill
        return always(Schedule(64, keys, warps, 2, dependent_launch=True))
    return always(Schedule(16, 16, 4, 1, dependent_launch=True))


ONE = AttentionVariant("attention", _few_queries, 1)
DRAFTS = AttentionVariant("attention, 2-4", _few_queries, 4, same_bits_as=ONE)
MORE_DRAFTS = AttentionVariant("attention, 5-16", _few_queries, FEW_QUERIES, same_bits_as=ONE)
PROMPTS = AttentionVariant("attention, 17-511", _prompts, LONG_PROMPT - 1)
LONG_PROMPTS = AttentionVariant("attention, 512+", _prompts, same_bits_as=PROMPTS)
VARIANTS = ONE, DRAFTS, MORE_DRAFTS, PROMPTS, LONG_PROMPTS


def variant_for(max_query_len: int) -> AttentionVariant:
    return next(variant for variant in VARIANTS if max_query_len <= variant.most_queries)


def least_alike(max_query_len: int) -> int:
    """The lowest bound that gives the same launches, so that all prompts share two plans."""
    is_long = max_query_len >= LONG_PROMPT
    return LONG_PROMPT if is_long else min(max(max_query_len, 1), FEW_QUERIES + 1)
