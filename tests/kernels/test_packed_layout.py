"""What the packed function refuses, and how it says so."""

import pytest
import torch

from gdn_decode import UnsupportedError
from gdn_decode import fused_recurrent_gated_delta_rule_packed_decode as packed
from gdn_patch.measure.delta_rule.layer import Layer
from support.numerics import DEVICE, Inputs, same_bits

SMALL = Layer(2, 4, 16, 16)


def every_other(t):
    return t.repeat_interleave(2, dim=-1)[..., ::2]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("mixed_qkv", lambda t: t[None], r"expected shape \[B, .*got \[1, 3, 128\]"),
        ("mixed_qkv", lambda t: t[:, :-1], "whole H.*got rows of 127"),
        ("mixed_qkv", every_other, "expected stride 1 in dimension 1"),
        ("mixed_qkv", torch.Tensor.double, "got torch.float64"),
        ("a", lambda t: t[:2], r"\[B=3, HV=4\], got \[2, 4\]"),
        ("a", lambda t: t.to("meta"), "device.*got meta"),
        ("b", lambda t: t.T.contiguous().T, r"got strides \(1, 3\)"),
        ("A_log", every_other, "expected stride 1"),
        ("dt_bias", lambda t: t[:3], r"\[HV=4\], got \[3\]"),
        ("initial_state", lambda t: t.transpose(2, 3), "expected stride 1 in dimension 3"),
        ("initial_state", lambda t: t.repeat(1, 2, 1, 1)[:, ::2], "stride 256 in dimension 1"),
        ("initial_state", lambda t: t[:1].expand_as(t), "do not overlap"),
        ("initial_state", lambda t: t[0], r"\[slots, HV, V, K\]"),
        ("initial_state", torch.Tensor.double, "got torch.float64"),
        ("out", lambda t: t[:, 0], r"\[B=3, 1, HV=4, V=16\], got \[3, 4, 16\]"),
        ("out", lambda t: t[:1].expand_as(t), "do not overlap"),
        ("out", every_other, "expected stride 1"),
        ("ssm_state_indices", torch.Tensor.float, "int32.*got torch.float32"),
        ("ssm_state_indices", lambda t: t[:, None], r"\[B=3\], got \[3, 1\]"),
        ("first_slot", lambda _: -1, "0 or more, got -1"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(name, spoil, message):
    x = Inputs(SMALL, DEVICE).packed(3)
    packed(**x)  # a remembered good call must not let the bad one through
    before = x["initial_state"].clone()
    with pytest.raises(ValueError, match=f"`{name}`.*{message}"):
        packed(**x | {name: spoil(x.get(name))})
    assert same_bits(x["initial_state"], before)


def test_a_head_ratio_that_is_not_whole():
    with pytest.raises(ValueError, match="divides the state's 6 value heads, got 4"):
        packed(**Inputs(Layer(4, 6, 16, 16), DEVICE).packed(1))


@pytest.mark.parametrize("layer", [Layer(1, 1, 257, 16), Layer(1, 1, 16, 257)], ids=str)
def test_heads_past_the_limit(layer):
    with pytest.raises(UnsupportedError, match="from 1 to 256"):
        packed(**Inputs(layer, DEVICE).packed(1))
