"""Fills the disk cache of a host's kernel that compiles slowly, while other kernels are timed."""

import multiprocessing
from collections.abc import Callable

import torch

from gdn_decode.tuning import VARIANTS

from ..measure import timing
from ..measure.peers import installed_stock
from ..measure.record import AnyLayer, Operation


def _run_once(
    operation: Operation, variant: str, layer: AnyLayer, chosen: str, device: int
) -> None:
    """A failure here does no harm: the search meets it again, and reports it."""
    torch.cuda.set_device(device)
    if stock := installed_stock():
        stock.chosen, layer = chosen, operation.as_served(layer, stock, room=0)
        for target in operation.targets(VARIANTS[variant], stock):
            for batch in operation.calibrated_batches:
                runs = target.workload(layer, batch, stock, room=0).runs
                for peer in runs.keys() & target.peers:
                    runs[peer]()


def start(
    operation: Operation, variant: str, layer: AnyLayer, chosen: str, room: int
) -> Callable[[], object]:
    """Gives a function that waits for the end. Where memory is short, it starts nothing."""
    if chosen not in operation.slowly_compiled_peers or room < timing.ROOM:
        return lambda: None
    work = operation, variant, layer, chosen, torch.cuda.current_device()
    helper = multiprocessing.get_context("forkserver").Process(target=_run_once, args=work)
    helper.start()
    return helper.join
