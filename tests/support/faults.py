"""Faults that spoil answers in silence. Tests plant them, to show that they would notice."""

from unittest import mock

from gdn_patch.server.core.rings import Rings
from gdn_patch.server.vllm import drafts


def snapshots_without_a_fold():
    fold = Rings.fold

    def copy(rings, layers, source, target, start, count):
        fold(
            rings, layers, source, target, start, count if source is target else count.clamp(max=0)
        )

    return mock.patch.object(Rings, "fold", copy)


def resuming_without_a_fold():
    return mock.patch.object(drafts.Speculation, "_fold_resumed_prompts")


def half_port():
    """On 0.36 vLLM folds our rings as if they were its own. The shapes fit, and nothing raises."""
    from gdn_patch.server.vllm.releases import v0_36

    ours = v0_36._make_folder
    return mock.patch.object(v0_36, "_make_folder", lambda stock, *x: ours(stock, *x) and stock(*x))
