"""The other tests trust the reference, so it is held to the textbook's matrix form here."""

import math

import torch

from gdn_decode import reference
from gdn_patch.measure.accuracy import in_float64
from gdn_patch.measure.delta_rule.layer import Layer
from support.numerics import Inputs


def test_packed_reference_is_the_gated_delta_rule():
    H, HV, K, V = 2, 6, 5, 3
    x = in_float64(Inputs(Layer(H, HV, K, V), "cpu").packed(2))
    before = x["initial_state"].clone()
    out, state = reference.fused_recurrent_gated_delta_rule_packed_decode(**x)
    for row, slot in enumerate(x["ssm_state_indices"]):
        qs, ks, vs = x["mixed_qkv"][row].split([H * K, H * K, HV * V])
        for head in range(HV):
            q, k = (t.view(H, K)[head // 3] for t in (qs, ks))
            q, k = (t / math.sqrt(t @ t + 1e-6) for t in (q, k))
            rate = math.log1p(math.exp(x["a"][row, head] + x["dt_bias"][head]))
            decay = math.exp(-math.exp(x["A_log"][head]) * rate)
            beta = 1 / (1 + math.exp(-x["b"][row, head]))
            forget = decay * (torch.eye(K) - beta * torch.outer(k, k))
            expected = before[slot, head] @ forget + beta * torch.outer(vs.view(HV, V)[head], k)
            torch.testing.assert_close(state[slot, head], expected, rtol=0, atol=1e-13)
            torch.testing.assert_close(out[row, 0, head], expected @ q / K**0.5, rtol=0, atol=1e-13)
