"""Compares a layer's core with the host's. Decodes are made up, and steps with prompts are real."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import comparison
from ..checks.comparison import Draw, InconclusiveError, Results, sketch
from ..states import STATES
from .views import PADDING, Activations, Decodes, Layer, Prompts, RowKinds, Rows

Decode = Callable[[Decodes, Activations], None]

_MOST_COPIED_BYTES = 16 << 20


def _rehearse(
    layer: Layer, like: Decodes, rows: int, draw: Draw, run: Callable[[Decodes], Tensor]
) -> Results:
    table, live, slots = comparison.slot_table(like.slots, rows)
    history, state, *_ = layer.cache()
    pools = draw.pool(history, slots), draw.states(state, slots)
    with layer.rehearsing(pools, table[:, 0]):
        out = run(Decodes(rows, table[:, 0], None))
    return {"the output": out[live], "the conv's history": pools[0], "the state": pools[1]}


def compare_decodes(layer: Layer, like: Decodes, x: Activations, most: int, ours: Decode) -> None:
    def run(rows: int, draw: Draw, is_ours: bool) -> Results:
        made = Activations(*(draw.rows(tensor, rows) for tensor in x))

        def core(decodes: Decodes) -> Tensor:
            ours(decodes, made) if is_ours else layer.run_stock(Rows.ALL, made)
            return made.out

        return _rehearse(layer, like, rows, draw, core)

    comparison.compare(run, range(1, most + 1), x.out.device)


def compare_norms(layer: Layer, like: Decodes, x: Activations, ours: Decode) -> None:
    """The whole layer shows where the gate lies, and all that happens between core and norm."""

    def run(rows: int, draw: Draw, is_ours: bool) -> Results:
        hidden = draw.normal(x.out.dtype, rows, layer.facts.hidden_size)

        def whole(decodes: Decodes) -> Tensor:
            def core(given: Activations) -> None:
                ours(decodes, given) if is_ours else layer.run_stock(Rows.ALL, given)

            return layer.run_whole(hidden, core)

        return _rehearse(layer, like, rows, draw, whole)

    comparison.compare(run, [len(x.out)], x.out.device)  # LoRA has tables for only so many


class PromptKind(NamedTuple):
    rows: RowKinds
    has_decodes: bool
    has_checkpoints: bool
    has_padding: bool


def kind_of(
    layer: Layer, decodes: Decodes | None, prompts: Prompts, x: Activations
) -> PromptKind | None:
    if (rows := layer.scheduled_rows()) is None:
        return None
    is_padded = len(x.out) > prompts.tokens + (decodes.rows if decodes else 0)
    has_checkpoints = prompts.checkpoint_slots is not None
    return PromptKind(rows, bool(decodes), has_checkpoints, is_padded)


class Shadow:
    """What our kernels would make of a real step. They take a few rows at a time, whose slots are
    copied before and put back after, and only sketches of the results are kept.
    """

    def __init__(
        self,
        layer: Layer,
        decodes: Decodes | None,
        prompts: Prompts,
        x: Activations,
        ours: Callable[[Decodes | None, Prompts], None],
    ):
        self.decodes, self.prompts, self.out = decodes, prompts, x.out
        conv = layer.conv()
        history = conv["conv_state"][..., : conv["conv_weight"].shape[1] - 1]  # the rest is drafts'
        self.pools = {"the conv's history": history, "the state": layer.recurrence()["state"]}
        self.first = decodes.rows if decodes else 0
        self.starts: list[int] = [*range(self.first), *prompts.starts.tolist()]
        self.named = [[slot] for slot in decodes.slots.tolist()] if decodes else []
        columns = [x for x in (prompts.slots, prompts.checkpoint_slots) if x is not None]
        self.named += torch.stack(columns, 1).tolist()
        slot_bytes = len(columns) * sum(pool[0].nbytes for pool in self.pools.values())
        count, rows = max(_MOST_COPIED_BYTES // slot_bytes, 1), len(self.named)
        parts = (range(row, min(row + count, rows)) for row in range(0, rows, count))
        self.parts = {part: self._slots(part) for part in parts}
        self.ours: dict[str, list[Tensor]] = defaultdict(list)
        for part in self.parts:
            self._record(part, ours)

    def _slots(self, part: range) -> Tensor:
        valid = range(STATES.row.first_slot, len(self.pools["the state"]))
        slots = [slot for row in part for slot in self.named[row] if slot in valid]
        return torch.tensor(slots, dtype=torch.long, device=self.out.device)

    def _note(self, part: range, found: dict[str, list[Tensor]]) -> None:
        tokens = slice(self.starts[part.start], self.starts[part.stop])
        found["the output"].append(sketch(self.out[tokens]))
        for name, pool in self.pools.items():
            found[name].append(sketch(pool[self.parts[part]]))

    def _alone(self, part: range) -> tuple[Decodes | None, Prompts]:
        """The step, with all other rows as padding."""
        is_other = torch.ones(len(self.named), dtype=torch.bool, device=self.out.device)
        is_other[part.start : part.stop] = False
        decodes, prompts = self.decodes, self.prompts
        if decodes:
            slots = decodes.slots.masked_fill(is_other[: self.first], PADDING)
            decodes = decodes._replace(slots=slots)
        slots = prompts.slots.masked_fill(is_other[self.first :], PADDING)
        return decodes, prompts._replace(slots=slots)

    def _record(self, part: range, ours: Callable[[Decodes | None, Prompts], None]) -> None:
        slots = self.parts[part]
        copies = [pool[slots] for pool in self.pools.values()]
        try:
            ours(*self._alone(part))
            self._note(part, self.ours)
        finally:
            for pool, copy in zip(self.pools.values(), copies, strict=True):
                pool[slots] = copy

    def compare(self, kind: PromptKind) -> None:
        """Once the host has taken the step."""
        stock: dict[str, list[Tensor]] = defaultdict(list)
        for part in self.parts:
            self._note(part, stock)
        joined = [{name: torch.cat(x) for name, x in side.items()} for side in (self.ours, stock)]
        comparison.require_alike(joined[0], joined[1])
        if kind.rows.resumed_prompt and not self.prompts.has_state.any():
            raise InconclusiveError  # the scheduler's numbers must mean something else now
