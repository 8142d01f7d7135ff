"""Faults that spoil answers in silence. Tests plant them, to show that they would notice."""

from unittest import mock

import gdn_decode
from gdn_patch.server.core.fold_planner import FoldPlanner
from gdn_patch.server.core.ring_store import RingStore
from gdn_patch.server.core.rings import Rings
from gdn_patch.server.vllm import drafts, mixed_attention, prefix_groups


def snapshots_without_a_fold():
    fold = Rings.fold

    def copy(rings, layers, source, target, start, count, own):
        count = count if source is target else count.clamp(max=0)
        fold(rings, layers, source, target, start, count, own)

    return mock.patch.object(Rings, "fold", copy)


def resuming_without_a_fold():
    return mock.patch.object(drafts.Speculation, "_fold_resumed_prompts")


def half_port():
    """On 0.36 vLLM folds our rings as if they were its own. The shapes fit, and nothing raises."""
    from gdn_patch.server.vllm.releases import v0_36

    ours = v0_36._make_folder
    return mock.patch.object(v0_36, "_make_folder", lambda stock, *x: ours(stock, *x) and stock(*x))


def no_fold_after_a_step(has_drafts=False):
    return mock.patch.object(drafts.Speculation if has_drafts else FoldPlanner, "after_step")


def rings_by_row():
    """They do not follow their requests."""
    send = RingStore.send

    def once(store, *rows):
        if not store._sent:
            send(store, *rows)

    return mock.patch.object(RingStore, "send", once)


def rings_of_eight_tokens():
    """As many as vLLM's own replay takes in a step."""
    verify = gdn_decode.verify_tokens

    def cut(*given, ring_count, **named):
        return verify(*given, ring_count=ring_count % 8, **named)

    return mock.patch.object(gdn_decode, "verify_tokens", cut)


def groups_of_an_earlier_step():
    arguments_for, found = prefix_groups.arguments_for, {}

    def stale(call):
        if (shape := (call["q"].shape, call["block_table"].shape)) in found:
            return found[shape] | {"same_batch": True}
        return found.setdefault(shape, arguments_for(call))

    return mock.patch.object(prefix_groups, "arguments_for", stale)


def decodes_without_their_context():
    """Only in a step whose attention is cut in two."""
    call_for = mixed_attention.call_for

    def spoilt(*given):
        call = call_for(*given)
        return call | {"seqused_k": call["cu_seqlens_q"].diff()}

    return mock.patch.object(mixed_attention, "call_for", spoilt)
