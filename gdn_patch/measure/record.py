"""What `check`, `bench`, `tune` and calibration know of an operation. ops/ has the records."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from gdn_decode.launch import Launcher, gpu_of
from gdn_decode.schedule import Gpu, Variant
from gdn_decode.tuning import AnySchedule, Ranges

from .accuracy import FEW_ROWS, Outcome, in_float64, worst_head_error
from .model import Choice
from .peers import Stock
from .timing import Arguments, Runs, Workload, calls


class AnyLayer(Protocol):
    """An operation's sizes and dtypes. It can be hashed and pickled, and `str` describes it."""

    @property
    def shape(self) -> Hashable:
        """As the operation's variants take it."""

    @property
    def row_size(self) -> int:
        """What a row adds to a batch's size, in the unit of a tuning table's limits."""

    @property
    def columns(self) -> Mapping[str, object]:
        """What tells it from others in `bench`'s report."""


LayerT = TypeVar("LayerT", bound=AnyLayer)


@dataclass(frozen=True)
class Layers(Generic[LayerT]):
    checked: Sequence[LayerT]  # on a GPU
    small: Sequence[LayerT]  # for the interpreter, which is slow
    real: Sequence[LayerT]  # of served models: no schedule may spill registers for these
    odd: LayerT  # its sizes are no powers of two


@dataclass(frozen=True)
class Rows:
    """How a call divides into the rows of its batch."""

    names: tuple[str, ...]  # the arguments whose first axis is the batch

    def first(self, count: int, x: Arguments) -> Arguments:
        return x | {name: x[name][:count] for name in self.names if x.get(name) is not None}

    def select(self, rows: slice, x: Arguments, tensor: Tensor) -> Tensor:
        """A view of the call's output, or of one of those arguments."""
        return tensor[rows]


@dataclass(frozen=True)
class Sequences(Rows):
    """A row is a sequence of `starts`, and `names` have its tokens on their first axis."""

    per_sequence: tuple[str, ...]
    starts: str = "cu_seqlens"

    def first(self, count: int, x: Arguments) -> Arguments:
        starts = x[self.starts][: count + 1]
        tables = {name: x[name][:count] for name in self.per_sequence if name in x}
        return super().first(int(starts[-1]), x) | tables | {self.starts: starts}

    def select(self, rows: slice, x: Arguments, tensor: Tensor) -> Tensor:
        starts = x[self.starts].tolist()
        first, end, _ = rows.indices(len(starts) - 1)
        return tensor[starts[first] : starts[end]]


class Results(NamedTuple):
    output: Tensor
    state: Tensor | None = None


class Benchmark(NamedTuple):
    """One table of `bench`."""

    name: str
    variant: Variant[Any, Any]
    workload: Callable[..., Workload]  # of (layer, batch, stock, *, room)
    beside_a_copy: bool = False  # of as many bytes as the operation moves
    batches: tuple[int, ...] = ()  # these two stand in for the operation's
    bytes_moved: Callable[[Any, int], int] | None = None


class Served(NamedTuple):
    ours: str  # the run of a workload that stands for gdn-decode
    host_keeps: bool  # a patched server runs stock here


class Target(NamedTuple):
    """Where `tune` times a schedule: in one run of a workload."""

    workload: Callable[..., Workload]
    ours: str = "ours"
    peers: tuple[str, ...] = ("stock",)  # the runs that a patched server could take instead
    is_eager: bool = False  # a server runs it outside any graph, so its Python counts
    allowed: Callable[[float], float] = float  # of a peer's time: the most that is still a draw


class Operation(ABC, Generic[LayerT]):
    name: str  # for `--kernel`
    function: Callable[..., Any]
    reference: Callable[..., Any]  # with the same arguments
    launchers: tuple[Launcher[Any], ...]
    variants: tuple[Variant[Any, Any], ...]
    layers: Layers[LayerT]
    rows: Rows
    slots: str | None = None  # the argument that has each row's slots; 0 is padding
    pools: tuple[str, ...] = ()  # the arguments whose first axis is the slot
    benchmark_batches: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 128, 256)
    most_rows = 1 << 30  # in a call
    invariant_from: int | None = 1  # the batch from which on a row's bits stay the same
    allocations = 0  # of scratch memory, in a call with its `arguments`
    wins_only_where_timed = False  # the host keeps all batches past `tuned_batches`
    lone_wins_from = 0  # below this batch, the host also keeps a win between two of its own
    calibrated_batches: tuple[int, ...] = (1, 4, 16, 64, 256)  # among the tuned ones
    shortlisted = 3  # the first of `candidates`, which a calibration tries
    own_peers: Mapping[str, str] = {}  # by run: another operation of ours that it calls
    # Values of `Stock.chosen`. None may tune itself on the GPU, which would spoil other timings.
    slowly_compiled_peers: tuple[str, ...] = ()

    @abstractmethod
    def arguments(self, variant: Variant, layer: LayerT, batch: int, device: str) -> Arguments:
        """Seeded, and laid out as a host passes them."""

    @abstractmethod
    def bytes_moved(self, variant: Variant, layer: LayerT, batch: int) -> int:
        """By a mean call of its benchmark, leaving out what is too small to count."""

    @abstractmethod
    def chosen_layers(self, choice: Choice) -> list[LayerT]:
        """Empty if the user named none."""

    @abstractmethod
    def benchmarks(self, stock: Stock | None) -> list[Benchmark]: ...

    @abstractmethod
    def candidates(self, variant: Variant, layer: LayerT, gpu: Gpu) -> Iterable[AnySchedule]:
        """The schedules that are worth trying for this variant's group, likelier ones first."""

    def shortlist(self, variant: Variant, layer: LayerT, gpu: Gpu) -> Iterable[AnySchedule]:
        """The few that a calibration tries. At least two must fit this GPU."""
        return itertools.islice(self.candidates(variant, layer, gpu), self.shortlisted)

    def call_count(self, layer: LayerT) -> int:
        """Of calls that need kernels of their own."""
        return 1

    def call_to_compile(self, variant: Variant, layer: LayerT, number: int) -> Arguments:
        return self.arguments(variant, layer, 2, "cpu")

    def as_served(self, layer: LayerT, stock: Stock, room: int) -> LayerT:
        """With the layouts that this host chooses."""
        return layer

    def applies(self, variant: Variant, layer: LayerT) -> bool:
        return True

    def companions(self, variant: Variant, layer: LayerT) -> dict[Launcher[Any], Callable[[], Any]]:
        """Kernels without schedules that it needs, each with a call on CPU tensors."""
        return {}

    def product_error(self, layer: LayerT) -> float:
        """The relative error that it may add by rounding the operands of matrix products."""
        return 0

    def results(self, x: Arguments, returned: Any) -> Results:
        return Results(*returned)

    def as_numbers(self, x: Arguments) -> Arguments:
        """After a call, with any tensor that it leaves in a layout of its own decoded."""
        return x

    def check(self, variant: Variant, layer: LayerT, batch: int, rows: int, device: str) -> Outcome:
        """Run the first `rows` of a batch, and compare with the reference in float64."""
        return self.judge(self.rows.first(rows, self.arguments(variant, layer, batch, device)))

    def judge(self, x: Arguments) -> Outcome:
        if self.slots:
            x[self.slots][1:2] = 0
        wide = in_float64(x)
        exact = self.results(wide, self.reference(**wide))
        output, state = self.results(x, self.function(**x))
        few = slice(FEW_ROWS)
        # The output is a small sum of large terms, which magnifies the arithmetic's own error.
        errors = [worst_head_error(output, exact.output, 1, 4e-6)]
        first_rows = [self.rows.select(few, x, output)]
        if state is not None and exact.state is not None:
            errors.append(worst_head_error(state, exact.state, 2))
            first_rows.append(state[x[self.slots][few] if self.slots else few])
        return Outcome(errors, first_rows)

    def benchmark_layers(self, choice: Choice) -> Sequence[LayerT]:
        return self.chosen_layers(choice) or self.layers.real

    def served(self, variant: Variant, layer: LayerT, batch: int, stock: Stock | None) -> Served:
        """Beside the rival that the host prefers. `stock` is None where it was not timed."""
        if not stock:
            return Served("ours", False)
        rival = next(iter(self.rivals(layer, stock).values()), None)
        return Served(
            "ours", not ours_runs(variant, layer, stock, rival).at(batch * layer.row_size)
        )

    def eager_calls(self, stock: Stock | None) -> Runs:
        """Ours and its peers at batch 1, for their time in Python."""
        x = self.arguments(self.variants[0], self.layers.real[0], 1, "cuda")
        return calls(x, {"ours": self.function})

    def targets(self, variant: Variant, stock: Stock | None) -> list[Target]:
        return [Target(b.workload) for b in self.benchmarks(stock) if b.variant is variant]

    def rivals(self, layer: LayerT, stock: Stock | None) -> dict[str, str]:
        """Where a server has one peer of several: each one's run, and its name in a table."""
        return {}

    def tuned_batches(self, variant: Variant, layer: LayerT, room: int) -> list[int]:
        """Ascending. `room` is the memory, in bytes, that one run should go through."""
        return list(self.benchmark_batches)

    def compiled_as(self, schedule: Any) -> AnySchedule:
        """The same for all schedules that compile to the same kernel."""
        return schedule

    @contextlib.contextmanager
    def held_to(self, schedule: AnySchedule) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for launcher in self.launchers:
                stack.enter_context(launcher.held_to(schedule))
            yield

    def variants_for(self, layer: LayerT) -> list[Variant[Any, Any]]:
        return [variant for variant in self.variants if self.applies(variant, layer)]


def ours_runs(
    variant: Variant, layer: AnyLayer, stock: Stock, rival: str | None = None
) -> Ranges[bool]:
    return variant.ours_runs(layer.shape, gpu_of(torch.device("cuda")), rival or stock.host.package)
