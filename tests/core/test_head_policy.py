"""Which steps the screened head takes, and what its copies may cost."""

import math
import os

import pytest

from gdn_decode import tuning
from gdn_decode.head.schedules import DRAFT, TOPK, Shape
from gdn_decode.schedule import Gpu
from gdn_patch.server.core import head
from gdn_patch.server.core.head import Taken

SPARK, QWEN, GIB = Gpu("cuda", 121, 32, "GB10"), Shape(248320, 2560), 1 << 30
ONE, NONE = frozenset([1]), frozenset()
BOTH, SAMPLES = Taken(ONE, ONE), Taken(ONE, NONE)
EIGHT_BITS = 248320 * 2560


def tune(variant, most):
    comparison = tuning.Comparison("0.36.0", tuning.Ranges([(most, True), (math.inf, False)]))
    tuning.users()[variant.key(QWEN, SPARK)] = tuning.Entry(None, {"vllm": comparison})


def test_it_goes_by_the_figures_of_that_gpu_and_head_unless_asked():
    assert "no figures" in head.forecast(QWEN, SPARK, False).why
    tune(DRAFT, 2)
    assert head.wins(QWEN, SPARK, True) == (NONE, NONE)
    assert [str(need) for need in head.needs(QWEN, SPARK, True)] == ["head"]
    tune(TOPK, 1)
    assert head.wins(QWEN, SPARK, True) == (ONE, {1, 2}) and not head.needs(QWEN, SPARK, True)
    assert head.wins(QWEN, SPARK, False) == SAMPLES
    assert not head.wins(QWEN._replace(C=1024), SPARK, False).sampled
    assert head.forecast(QWEN, SPARK, False).why.endswith("if the cache gets 11.8 GiB")
    os.environ["GDN_DECODE_HEAD"] = "1"
    assert head.wins(QWEN, SPARK, True) == ({*range(1, 33)},) * 2


def test_the_wider_kernels_are_compiled_only_where_they_will_run():
    assert [Taken(ONE, frozenset(n)).most_tokens for n in ([], [16], [17])] == [16, 16, 32]


@pytest.mark.parametrize(("parts", "kept"), [(30, BOTH), (29.9, SAMPLES), (20, SAMPLES)])
def test_the_drafts_copy_gives_way_first(parts, kept):
    assert head.within_memory(QWEN, BOTH, parts * EIGHT_BITS, 10 * GIB) == kept


def test_by_default_it_takes_at_most_a_twentieth_and_leaves_room_for_graphs():
    assert "a twentieth" in head.within_memory(QWEN, BOTH, 20 * EIGHT_BITS - 1, 10 * GIB).why
    refusal = head.within_memory(QWEN, BOTH, 100 * GIB, 4 * GIB)
    assert "too little memory" in refusal.why and not refusal.warns


def test_even_when_asked_it_leaves_the_longest_context():
    os.environ["GDN_DECODE_HEAD"] = "1"
    assert head.within_memory(QWEN, BOTH, 3 * GIB, 2 * GIB) == BOTH
    assert head.within_memory(QWEN, BOTH, 3 * GIB, EIGHT_BITS).warns
