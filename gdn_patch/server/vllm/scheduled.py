"""Which rows the scheduler has put into the step in progress. Only comparisons need that."""

from dataclasses import dataclass
from typing import Any

from ...hosts.vllm import names
from .. import patching
from ..core.views import RowKinds
from ..patching import Function
from . import host


@dataclass
class _Current:
    output: Any = None
    kinds: RowKinds | None = None


_current = _Current()


def _note(stock: Function, worker: Any, scheduler_output: Any, *others: Any, **named: Any) -> Any:
    _current.output = scheduler_output
    try:
        return stock(worker, scheduler_output, *others, **named)
    finally:
        _current.output = _current.kinds = None


def install() -> None:
    patching.replace(host.class_with("worker", names.STEP), names.STEP, _note)


def _kinds_in(output: Any) -> RowKinds:
    cached, lengths = output.scheduled_cached_reqs, output.num_scheduled_tokens
    computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    computed |= {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
    drafted = output.scheduled_spec_decode_tokens
    rows = {(bool(computed[name]), n > 1) for name, n in lengths.items() if name not in drafted}
    return RowKinds(resumed_prompt=(True, True) in rows, new_single_token=(False, False) in rows)


def row_kinds() -> RowKinds | None:
    if _current.output is not None and _current.kinds is None:
        _current.kinds = _kinds_in(_current.output)
    return _current.kinds
