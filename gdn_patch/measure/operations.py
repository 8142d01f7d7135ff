"""Each kernel of a tuning table, with a function and arguments that run it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gdn_decode
from gdn_decode import packed, recurrent, replay, step, tokens
from gdn_decode.launch import Launcher

from .inputs import Inputs, Layer

Arguments = dict[str, Any]

FEW_ROWS = 3


class Operation(NamedTuple):
    launcher: Launcher
    name: str  # in gdn_decode, and in its reference
    arguments: Callable[[Inputs, int], Arguments]

    def __call__(self, **arguments: Any) -> Any:
        return getattr(gdn_decode, self.name)(**arguments)

    def with_options(self, **options: Any) -> "Operation":
        return self._replace(arguments=lambda *given: self.arguments(*given) | options)


def _ragged(inputs: Inputs, batch: int) -> Arguments:
    return inputs.tokens([3 - row % 3 for row in range(batch)], 3)


def _mostly_empty(inputs: Inputs, batch: int) -> Arguments:
    """More requests than tokens, yet fewer among the first FEW_ROWS: both variants run on those."""
    return inputs.tokens([1, 1, 3, *[0] * batch][:batch], 3)


_packed = Operation(
    packed.launcher, "fused_recurrent_gated_delta_rule_packed_decode", Inputs.packed
)
_step = Operation(step.launcher, "decode_step", Inputs.step)
_tokens = Operation(tokens.launcher, "fused_sigmoid_gating_delta_rule_update", _ragged)
_replay = Operation(replay.launcher, "fused_recurrent_gated_delta_rule_replayssm", Inputs.replay)

OPERATIONS = {
    "packed": _packed,
    "packed, prefetch": _packed.with_options(prefetch_state=True),
    "step, norm": _step,
    "step": _step.with_options(z=None, norm_weight=None),
    "tokens": _tokens,
    "tokens, single": _tokens._replace(arguments=_mostly_empty),
    "replay": _replay,
    "replay, half reads": _replay.with_options(half_reads=True),
    "recurrent": Operation(
        recurrent.launcher, "fused_recurrent_gated_delta_rule", Inputs.recurrent
    ),
}


def applies(kernel: str, layer: Layer) -> bool:
    return kernel != "replay, half reads" or layer.allows_half_reads
