"""A row of vLLM's table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...features import Feature
from ..table import HostCode, Row


@dataclass(frozen=True)
class Release(Row):
    binding: str  # its module in server/vllm/releases
    fp8_linears: tuple[str, ...] = ()  # the kernels that leave block FP8 weights as they came
    replayed_drafts: int = 0  # the most that its own replay verifies
    prefills_in_place: bool = False  # FlashInfer's prefill does, on the pool of states
    fp8_flash_version: int = 3  # which Hopper takes for an FP8 cache

    def followed_by(
        self,
        since: tuple[int, int],
        modules: Mapping[str, str] | None = None,
        relies_on: Mapping[Feature, tuple[HostCode, ...]] | None = None,
        structure: Mapping[Feature, tuple[HostCode, ...]] | None = None,
        **changes: Any,
    ) -> "Release":
        """A later row, by what differs."""
        changes["modules"] = {**self.modules, **(modules or {})}
        changes["relies_on"] = {**self.relies_on, **(relies_on or {})}
        changes["structure"] = {**self.structure, **(structure or {})}
        return replace(self, since=since, **changes)
