"""Keeps the names that release 0.1.0 had in `layout`, `tuning` and `tokens`."""

from . import layout, tokens, tuning
from .delta_rule import layout as delta_rule_layout
from .delta_rule.schedule import Key, Schedule, Shape
from .tokens.schedules import SEVERAL, SINGLE
from .tuning import Comparison, Ranges, T


def climb(rungs: Ranges[T], heads: int) -> T:
    return Ranges(rungs).at(heads)


def variant(single: bool) -> str:
    return (SINGLE if single else SEVERAL).name


vars(layout).update(
    MAX_HEAD_SIZE=delta_rule_layout.MAX_HEAD_SIZE,
    Shape=Shape,
    check_heads=delta_rule_layout.check_heads,
    check_packed_row=delta_rule_layout.check_packed_row,
    check_state=delta_rule_layout.check_state,
)
vars(tokens).update(variant=variant)
vars(tuning).update(
    Contest=Comparison,
    GROUPS=(
        ("packed", "packed, prefetch"),
        ("step, norm",),
        ("step",),
        ("tokens", "tokens, single"),
        ("replay",),
        ("replay, half reads",),
        ("recurrent",),
    ),
    Key=Key,
    Ladder=Ranges[Schedule],
    Rungs=Ranges,
    Schedule=Schedule,
    climb=climb,
)
