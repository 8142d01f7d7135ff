"""The one dispatcher for a layer's core: its conv, its recurrence and, at times, its norm.

    decode step       deferred_step, or decode_step for a small batch, or the host
    mixed step        prefill_step or the host for the prompts, then the decoding rows
    speculative step  verify_tokens with its own conv or the host's, then the prompts

The host and the kernels without rings read a plain state. Where writes are deferred, the slots
that they get were folded before the step.
"""

import functools
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ...features import FUSED_NORM, FUSED_STEP, LEAN_STEP, Feature
from ...own_kernels import Ranges, kernels
from ...verdicts import UNMEASURED
from .. import checks
from ..checks import CHECKS
from ..fallback import attempt
from ..graphs import in_capture
from ..states import STATES
from . import decoding, layer_checks
from . import prompts as prompts_policy
from .rings import Rings
from .views import (
    PADDING,
    Activations,
    Decodes,
    DraftConv,
    Drafts,
    Layer,
    Norm,
    Prompts,
    Rows,
    Step,
)

Plan = TypeVar("Plan")

_MOST_CONVOLVED = 32  # tokens of a speculative step. For more, a conv of its own measured faster.


@dataclass
class _FusedPlan:
    workspace: Tensor  # has a row for each row of the largest batch that is fused
    with_norm: bool
    may_prefetch: bool  # behind our projection, which writes no state


@dataclass
class _LeanPlan:
    wins: Ranges[bool]
    workspace: Tensor  # for the decoding rows; it grows


def _unless_refused(feature: Feature, plan: Plan | str | None) -> Plan | None:
    """A text is the reason for having no plan."""
    if not isinstance(plan, str):
        return plan
    STATES.withdraw(feature, plan)
    return None


class LayerCore:
    def __init__(self, layer: Layer):
        self.layer = layer
        self.rings: Rings | None = None
        # Each is made once, outside any capture, and compiles all that it may launch.
        self.fused: _FusedPlan | None = None
        self.lean: _LeanPlan | None = None
        self.draft_workspace: Tensor | None = None  # for the conv in `verify_tokens`
        self._has_planned_fused = self._has_planned_lean = False
        self.expects_our_projection = False  # in some steps, as the kernel before it
        self.follows_our_projection = False  # in this one

    def run(self, step: Step, x: Activations) -> None:
        if not self._has_planned_lean and not in_capture(x.out):
            self._has_planned_lean = True
            self.lean = _unless_refused(LEAN_STEP, attempt(LEAN_STEP, self._plan_lean, x))
            self.draft_workspace = attempt(FUSED_STEP, self._plan_draft_conv, x)
        if step.drafts and self.rings:
            self._speculative_step(self.rings, step.drafts, step.prompts, x)
        elif step.prompts and not step.drafts:
            self._mixed_step(step, step.prompts, x)
        elif step.decodes and not step.drafts:
            self._decode_step(step, step.decodes, x)
        else:
            self.layer.run_stock(Rows.ALL, x)

    def _decode_step(self, step: Step, decodes: Decodes, x: Activations) -> None:
        if self.rings and self.rings.deferred_rows(step):
            self._defer(self.rings, decodes.slots, x, with_norm := self._norm_is_ours())
            if with_norm:
                self.layer.skip_norm()
        elif not attempt(FUSED_STEP, self._fuse, decodes, x):
            self.layer.run_stock(Rows.ALL, x)

    def _mixed_step(self, step: Step, prompts: Prompts, x: Activations) -> None:
        rings = self.rings if self.rings and self.rings.deferred_rows(step) else None
        # The prompts go first, as the host's prefill writes all rows of the output.
        beside = None if rings else step.decodes
        or_else = Rows.PROMPTS if rings else Rows.ALL
        is_lean = self._run_prompts(prompts, beside, x, or_else, others_wait=bool(step.decodes))
        if not step.decodes:
            return
        if rings:
            self._defer(rings, step.decodes.slots, x, with_norm=False)
        elif is_lean and not attempt(LEAN_STEP, self._decode_beside_prompts, step.decodes, x):
            self.layer.run_stock(Rows.DECODES, x)

    def _speculative_step(
        self, rings: Rings, drafts: Drafts, prompts: Prompts | None, x: Activations
    ) -> None:
        norm = self.layer.norm(x) if not prompts and self._norm_is_ours() else Norm()
        drafted = x.at(drafts.tokens) if prompts else x
        if attempt(FUSED_STEP, self._convolves_too, drafts, x):
            self._verify(rings, drafts, x, norm, self.draft_workspace)
        else:
            convolved = drafted._replace(qkv=self.layer.convolve_drafts(drafted.qkv))
            self._verify(rings, drafts, convolved, norm)
        if norm:
            self.layer.skip_norm()
        if not prompts:
            return
        prompted = x.at(drafts.prompt_tokens)
        self._run_prompts(prompts, None, prompted, Rows.PROMPTS, others_wait=True)
        if isinstance(drafts.tokens, Tensor):  # so the parts were copies
            x.out[drafts.tokens], x.out[drafts.prompt_tokens] = drafted.out, prompted.out

    def _run_prompts(
        self,
        prompts: Prompts,
        beside: Decodes | None,
        x: Activations,
        or_else: Rows,
        others_wait: bool,
    ) -> bool:
        """Whether the lean step took them. If not, the host has taken the rows `or_else`."""
        is_lean = bool(attempt(LEAN_STEP, self._wants_prompts, prompts, x, others_wait))
        if is_lean and checks.is_needed(LEAN_STEP):
            kind = attempt(LEAN_STEP, layer_checks.kind_of, self.layer, beside, prompts, x)
            if kind and attempt(LEAN_STEP, CHECKS.is_due, LEAN_STEP, (self, kind), x.out):
                self._run_beside_stock(kind, prompts, beside, x, or_else)
                return False
            # Its later kinds are compared while serving, so no graph may hold it.
            is_lean = not in_capture(x.out) and bool(
                attempt(LEAN_STEP, CHECKS.has_matched, LEAN_STEP, (self, kind), x.out)
            )
        if is_lean := is_lean and bool(attempt(LEAN_STEP, self._prefill, prompts, x)):
            self.layer.note_prefilled(prompts.slots)
        else:
            self.layer.run_stock(or_else, x)
        return is_lean

    def _norm_is_ours(self) -> bool:
        """Beside rings, which no comparison covers."""
        stays = checks.is_needed(FUSED_NORM) or self.layer.why_norm_stays
        return not (stays or self.layer.norm_is_in_a_graph())

    def _trusts_our_projection(self) -> bool:
        """Unreviewed code might launch something between it and the core."""
        return self.expects_our_projection and not STATES.unreviewed

    def _why_uncomparable(self, feature: Feature) -> str | None:
        has_more = checks.is_needed(feature) and not self.rings and len(self.layer.cache()) > 2
        return "a slot holds more than a conv's history and a state" if has_more else None

    # With rings. No kernel of the host's could take over from these, so `try_rings` comes first.

    def _defer(self, rings: Rings, slots: Tensor, x: Activations, with_norm: bool) -> None:
        layer, x = self.layer, x.at(slice(len(slots)))
        norm = layer.norm(x) if with_norm else Norm()
        kernels.deferred_step(
            *x[:3],
            out=x.out,
            indices=slots,
            ages=rings.ages,
            ring_indices=rings.indices,
            half_reads=rings.half_reads,
            **layer.recurrence(),
            **layer.conv(),
            **layer.rings(),
            **norm,
        )

    def _verify(
        self,
        rings: Rings,
        drafts: Drafts,
        x: Activations,
        norm: Norm,
        workspace: Tensor | None = None,
    ) -> None:
        """With a workspace, it runs the conv too."""
        layer = self.layer
        conv: DraftConv = {}
        if workspace is not None:
            conv = {**layer.conv(), "workspace": workspace, "num_accepted_tokens": drafts.accepted}
        kernels.verify_tokens(
            *x[:3],
            out=x.out,
            indices=drafts.slots,
            cu_seqlens=drafts.starts,
            ring_indices=rings.indices,
            window=rings.window or 0,
            half_reads=rings.half_reads,
            **layer.recurrence(),
            **layer.rings(),
            **layer.trackers(),
            **norm,
            **conv,
        )

    def _plan_draft_conv(self, x: Activations) -> Tensor | None:
        rings, facts = self.rings, self.layer.facts
        if not (rings and rings.window and facts.has_silu) or STATES.unreviewed:
            return None
        zeros = x.out.new_zeros(2, dtype=torch.int32)
        workspace = zeros.new_zeros(_MOST_CONVOLVED, facts.shape.H)
        padding = Drafts(zeros[:1] + PADDING, zeros, accepted=zeros[:1])
        self._verify(rings, padding, x.at(slice(1)), self.layer.norm(x.at(slice(1))), workspace)
        return workspace

    def _convolves_too(self, drafts: Drafts, x: Activations) -> bool:
        if self.draft_workspace is None or drafts.accepted is None:
            return False
        is_small = max(len(drafts.slots), len(x.qkv)) <= _MOST_CONVOLVED
        return is_small and self.layer.may_bypass(FUSED_STEP)

    def try_rings(self, rings: Rings, x: Activations) -> None:
        """Launches all that they need on a row of padding, and raises what that raises."""
        zeros = x.out.new_zeros(2, dtype=torch.int32)
        one, slots = zeros[:1], zeros[:1] + PADDING
        for norm in (Norm(), self.layer.norm(x)):
            if rings.window:
                self._verify(rings, Drafts(slots, zeros), x, norm)
            else:
                self._defer(Rings(rings.half_reads, ages=one), slots, x, bool(norm))
        rings.fold([self.layer] * 2, slots.expand(2, 1), slots.expand(2, 1), one, one, None)

    # The fused step

    def _fuse(self, decodes: Decodes, x: Activations) -> bool:
        layer = self.layer
        if not layer.may_bypass(FUSED_STEP):
            return False
        if is_first := not self._has_planned_fused and not in_capture(x.out):
            self._has_planned_fused = True
            self.fused = _unless_refused(FUSED_STEP, self._plan_fused(decodes.slots, x))
        if not (plan := self.fused) or decodes.rows > (most := len(plan.workspace)):
            return False
        if plan.with_norm and layer.norm_is_in_a_graph():
            return False

        def ours(decodes: Decodes, x: Activations, with_norm: bool = False) -> None:
            prefetch = plan.may_prefetch and self.follows_our_projection
            self._decode(decodes, x, plan.workspace, with_norm, prefetch)
            if with_norm:
                layer.skip_norm()

        def compare_decodes() -> None:
            layer_checks.compare_decodes(layer, decodes, x, most, ours)

        def compare_norms() -> None:
            layer_checks.compare_norms(layer, decodes, x, functools.partial(ours, with_norm=True))

        if not CHECKS.allows(FUSED_STEP, self, x.out, compare_decodes):
            return False
        with_norm = plan.with_norm and CHECKS.allows(FUSED_NORM, self, x.out, compare_norms)
        if is_first:
            return False  # so that the separate kernels are compiled too
        ours(decodes, x, with_norm)
        return True

    def _decode(
        self,
        decodes: Decodes,
        x: Activations,
        workspace: Tensor,
        with_norm: bool,
        prefetch: bool = False,
    ) -> None:
        layer, x = self.layer, x.at(slice(len(decodes.slots)))
        norm = layer.norm(x) if with_norm else Norm()
        kernels.decode_step(
            *x[:3],
            out=x.out,
            indices=decodes.slots,
            has_initial_state=decodes.has_state,
            workspace=workspace,
            prefetch_state=prefetch,
            **layer.recurrence(),
            **layer.conv(),
            **norm,
        )

    def _plan_fused(self, like: Tensor, x: Activations) -> _FusedPlan | str:
        layer, facts = self.layer, self.layer.facts
        if layer.host_replays:
            return f"{STATES.host.title}'s replay has its own kernel"
        if why := decoding.why_not_fused(facts) or self._why_uncomparable(FUSED_STEP):
            return why
        with_norm = not (why := layer.why_norm_stays)
        if not (rows := decoding.most_fused_rows(facts, like.device, with_norm)):
            return UNMEASURED
        workspace = like.new_zeros(rows, facts.shape.H, dtype=torch.int32)
        padding = Decodes(1, like.new_full((1,), PADDING), None)
        may_prefetch = self._trusts_our_projection()
        try:
            for prefetch in {False, may_prefetch}:  # each is a kernel of its own
                self._decode(padding, x, workspace, with_norm, prefetch)
        except ValueError as error:
            return f"it does not cover this layer: {error}"
        fused = "conv, recurrence and norm" if with_norm else "conv and recurrence"
        rest = f". The norm stays separate: {why}" if why else ""
        STATES.say_once(f"fuses {fused} up to batch {rows}{rest}")
        return _FusedPlan(workspace, with_norm, may_prefetch)

    # The lean step

    def _wants_prompts(self, prompts: Prompts, x: Activations, others_wait: bool) -> bool:
        layer, plan = self.layer, self.lean
        if not plan or not layer.may_bypass(LEAN_STEP):
            return False
        if STATES.warming_up and not in_capture(x.out):
            # The host sizes its cache by these steps and compiles its kernels in them. It may get
            # any later step back, so it takes this one, after ours has run on padding.
            self._prefill(prompts._replace(slots=torch.full_like(prompts.slots, PADDING)), x)
            return False
        wins = plan.wins.at(prompts.rows * layer.facts.shape.HV)
        return wins and not prompts_policy.host_is_faster(layer.facts, prompts, others_wait)

    def _run_beside_stock(
        self,
        kind: layer_checks.PromptKind,
        prompts: Prompts,
        beside: Decodes | None,
        x: Activations,
        rows: Rows,
    ) -> None:
        """The host's result counts."""

        def ours(decodes: Decodes | None, prompts: Prompts) -> None:
            self._prefill(prompts, x)
            if decodes:
                self._decode_beside_prompts(decodes, x)

        with checks.observing_stock():
            shadow = attempt(LEAN_STEP, layer_checks.Shadow, self.layer, beside, prompts, x, ours)
            self.layer.run_stock(rows, x)
        if shadow:
            CHECKS.judge(LEAN_STEP, (self, kind), functools.partial(shadow.compare, kind))

    def _prefill(self, prompts: Prompts, x: Activations) -> bool:
        kernels.prefill_step(
            *x[:3],
            out=x.out,
            indices=prompts.slots,
            cu_seqlens=prompts.starts,
            has_initial_state=prompts.has_state,
            checkpoint_offsets=prompts.checkpoint_offsets,
            checkpoint_indices=prompts.checkpoint_slots,
            **self.layer.recurrence(),
            **self.layer.conv(),
        )
        return True

    def _decode_beside_prompts(self, decodes: Decodes, x: Activations) -> bool:
        if not (plan := self.lean) or self.layer.host_replays:
            return False
        if len(plan.workspace) < decodes.rows:
            plan.workspace = plan.workspace.new_zeros(2 * decodes.rows, plan.workspace.shape[1])
        self._decode(decodes, x, plan.workspace, with_norm=False)
        return True

    def _plan_lean(self, x: Activations) -> _LeanPlan | str:
        facts, x = self.layer.facts, x.at(slice(1))
        if why := prompts_policy.why_not(facts) or self._why_uncomparable(LEAN_STEP):
            return why
        if not any((wins := prompts_policy.wins(facts, x.out.device)).values):
            return f"{UNMEASURED}. {LEAN_STEP.switch}=1 turns it on"
        zeros = x.out.new_zeros(2, dtype=torch.int32)
        slots, is_false = zeros[:1] + PADDING, zeros[:1] > 0
        plan = _LeanPlan(wins, zeros.new_zeros(2, facts.shape.H))
        self._prefill(Prompts(1, 0, slots, zeros, is_false), x)
        if not self.layer.host_replays:
            self._decode(Decodes(1, slots, is_false), x, plan.workspace, with_norm=False)
        STATES.say_once("runs steps that hold a prompt through its lean step")
        return plan
