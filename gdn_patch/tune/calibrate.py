"""The process in which a server calibrates. `calibration.supervisor` starts and follows it."""

import contextlib
import copy
import json
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gdn_decode import tuning
from gdn_decode.launch import gpu_of

from ..calibration.results import Outcome
from ..calibration.supervisor import note
from ..errors import PatchError
from ..hosts.vllm import VLLM
from ..measure import compile_ahead, ops
from ..measure.checkpoint import Checkpoint
from ..measure.model import Choice
from ..measure.peers import Stock, installed_stock
from . import slow_peers, store, timings
from .search import NoScheduleError
from .short import NoisyError, ShortSearch, WrongError

Json = Mapping[str, Any]

_OUTCOMES: dict[type, Outcome] = {
    WrongError: Outcome.WRONG,
    NoisyError: Outcome.NOISY,
    NoScheduleError: Outcome.CRASHED,
    torch.OutOfMemoryError: Outcome.UNFINISHED,
}


def _failure(error: Exception) -> dict[str, Any]:
    outcome = _OUTCOMES.get(type(error), Outcome.UNTIMED)
    says_it_all = outcome in (Outcome.WRONG, Outcome.NOISY)
    return {"outcome": outcome, "detail": "" if says_it_all else f"{type(error).__name__}: {error}"}


class Calibration:
    def __init__(self, job: Json, submit: compile_ahead.Submit, device: str):
        self.submit, self.device, self.room = submit, device, timings.room()
        self.choice = Choice(VLLM, "the model", job["ranks"], known=Checkpoint(**job["model"]))
        self.unproven = set(job["unproven"])  # operations, which no other is timed beside
        self.await_peer: dict[str, Callable[[], object]] = {}  # by the need's first variant

    def search(self, need: Json, stock: Stock | None) -> ShortSearch:
        """Its kernels start compiling."""
        (operation,) = ops.records([need["operation"]])
        group = [tuning.VARIANTS[name] for name in need["variants"]]
        layer = operation.chosen_layers(self.choice)[0]
        if stock:
            stock = copy.copy(stock)
            stock.chosen = need["chosen"]
            layer = operation.as_served(layer, stock, self.room)
        work = operation, group, layer, self.device, stock, self.room
        search = ShortSearch(*work, on_check=lambda is_checking: note(is_checking=is_checking))
        search.left_out = {
            run for run, ours in operation.own_peers.items() if ours in self.unproven
        }
        search.start_compiling(self.submit)
        return search

    def prepare(self, need: Json) -> None:
        search, variant = self.search(need, None), need["variants"][0]
        work = search.operation, variant, search.layer, need["chosen"], self.room
        self.await_peer[variant] = slow_peers.start(*work)

    def run(self, need: Json, stock: Stock | None) -> dict[str, Any]:
        if wait := self.await_peer.get(need["variants"][0]):
            wait()
        try:
            entries = self.search(need, stock).entries()
        except Exception as error:
            traceback.print_exc()
            if self.device == "cuda":
                torch.cuda.synchronize()  # after a kernel's fault it raises too, and so ends us
            return _failure(error)
        if not any(entry.hosts for entry in entries.values()):
            return {"outcome": Outcome.UNTIMED, "detail": "the host's kernel could not be built"}
        self.unproven.discard(need["operation"])
        tuning.CALIBRATED.update(entries)
        store.reload()
        return {"outcome": Outcome.TIMED, "entries": tuning.as_json(entries)}


def work(job: Json, device: str) -> None:
    if job["ignores_shipped"]:
        tuning.shipped().clear()
    tuning.CALIBRATED.update(tuning.from_json(job["entries"]))
    with compile_ahead.compilers(gpu_of(torch.device(device))) as submit:
        calibration = Calibration(job, submit, device)
        for need in job["needs"]:  # so they compile while the host is imported
            with contextlib.suppress(Exception):  # it comes again in its turn
                calibration.prepare(need)
        stock = installed_stock()
        for need in job["needs"]:
            note(has_begun=True)
            note(result=calibration.run(need, stock))


def main(text: str) -> None:
    job = json.loads(text)
    try:
        torch.cuda.set_device(job["device"])
        compile_ahead.compile_autotuned_side_by_side()
        work(job, "cuda")
    except (PatchError, RuntimeError) as error:
        note(error=f"{type(error).__name__}: {error}")
