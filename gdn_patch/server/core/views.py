"""A host's layer, step and engine, as the core sees them. Tensors are the host's own."""

import enum
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypedDict

import torch
from torch import Tensor

from ...features import Feature
from ...own_kernels import Shape

PADDING = -1  # as a slot

Tokens = slice | Tensor  # where some rows' tokens lie in a step's activations


class Activations(NamedTuple):
    """A core's inputs and its output, by token."""

    qkv: Tensor
    a: Tensor
    b: Tensor
    out: Tensor

    def at(self, tokens: Tokens) -> "Activations":
        return Activations(self.qkv[tokens], self.a[tokens], self.b[tokens], self.out[tokens])


class Decodes(NamedTuple):
    """Rows of one token. They lead their step."""

    rows: int  # with a graph's padding, so that a replay chooses as its capture did
    slots: Tensor
    has_state: Tensor | None  # false for a new prompt of one token


class Prompts(NamedTuple):
    rows: int
    tokens: int
    slots: Tensor
    starts: Tensor
    has_state: Tensor
    checkpoint_offsets: Tensor | None = None
    checkpoint_slots: Tensor | None = None


class Drafts(NamedTuple):
    """Under speculation all decoding rows are here, with drafts or without."""

    slots: Tensor
    starts: Tensor
    tokens: Tokens = slice(None)
    prompt_tokens: Tokens = slice(0)
    accepted: Tensor | None = None  # of each row's last step. Only where the step has no prompt.


class Step(NamedTuple):
    decodes: Decodes | None = None
    prompts: Prompts | None = None
    drafts: Drafts | None = None


class RowKinds(NamedTuple):
    """Those that a step has, of the rows that are easily taken for others."""

    resumed_prompt: bool
    new_single_token: bool


class Rows(enum.Enum):
    """Those of a step that are handed back to the host."""

    ALL = enum.auto()
    PROMPTS = enum.auto()
    DECODES = enum.auto()


# A layer's tensors, under the names that our kernels give them


class Recurrence(TypedDict):
    A_log: Tensor
    dt_bias: Tensor
    scale: float
    state: Tensor
    first_slot: int


class Conv(TypedDict):
    conv_state: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None


class RingPools(TypedDict):
    d_cache: Tensor
    k_cache: Tensor
    g_cache: Tensor


class Trackers(TypedDict):
    """By slot. Under speculation the host advances them, as it knows what was accepted."""

    ring_start: Tensor
    ring_count: Tensor


class DraftConv(TypedDict, total=False):
    """Empty where the host has run the conv."""

    conv_state: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    num_accepted_tokens: Tensor | None
    workspace: Tensor


class Norm(TypedDict, total=False):
    z: Tensor
    norm_weight: Tensor
    norm_eps: float
    gate: str


@dataclass(frozen=True, kw_only=True)
class LayerFacts:
    shape: Shape  # on this rank
    hidden_size: int
    dtype: torch.dtype  # of activations
    activation: str = "silu"  # of the conv
    scales_beta: bool = False
    decodes_packed: bool = True  # false if the user has turned that path of the host's off
    chosen_prefill: str = "auto"  # the backend that the user asked the host for
    prefill: str = "triton"  # the one that the host runs

    @property
    def has_silu(self) -> bool:
        return self.activation in ("silu", "swish")


class Layer(Protocol):
    """Ask for tensors at each call: the host may swap its cache or its weights."""

    @property
    def facts(self) -> LayerFacts: ...

    @property
    def host_replays(self) -> bool:
        """Its own kernel keeps rings for decoding rows, which none of ours can read."""

    @property
    def why_norm_stays(self) -> str | None:
        """Why our kernels must leave the gated norm to the host."""

    def recurrence(self) -> Recurrence: ...

    def conv(self) -> Conv: ...

    def rings(self) -> RingPools: ...

    def trackers(self) -> Trackers: ...

    def norm(self, x: Activations) -> Norm: ...

    def norm_is_in_a_graph(self) -> bool:
        """In this step. It then runs, whatever the core does."""

    def skip_norm(self) -> None:
        """Once."""

    def may_bypass(self, feature: Feature) -> bool:
        """Whether all that this feature would run instead of is the host's own code."""

    def convolve_drafts(self, qkv: Tensor) -> Tensor: ...

    def note_prefilled(self, slots: Tensor) -> None: ...

    def run_stock(self, rows: Rows, x: Activations) -> None: ...

    # For comparisons with stock

    def scheduled_rows(self) -> RowKinds | None:
        """As the scheduler has them, as asking the GPU would stall. None in a dummy step."""

    def rehearsing(self, pools: Sequence[Tensor], slots: Tensor) -> AbstractContextManager[None]:
        """This step is a decode of these slots, in a made-up conv history and state."""

    def cache(self) -> Sequence[Tensor]:
        """The conv's history, the state, and any rings."""

    def run_whole(self, hidden: Tensor, core: Callable[[Activations], None]) -> Tensor:
        """From projection to projection, around this core. The ranks' results are not summed."""


Wish = Literal["yes", "no", "unsaid", "unknown"]  # the user's, as to the host's flag for rings


class Flags(NamedTuple):
    """The host's, for advice."""

    rings: str
    no_rings: str
    window: str
    max_requests: str


@dataclass(frozen=True, kw_only=True)
class EngineFacts:
    """They follow from the model and the flags, so all workers find the same, as does `status`."""

    layer: LayerFacts
    flags: Flags
    max_requests: int
    unknown_model: str | None = None  # its type, if no feature was checked on it
    also_needs: tuple[Feature, ...] = ()  # for rings in this model
    generates: bool = True
    runs_triton: bool = True
    has_stages: bool = False  # pipeline or prefill context parallelism
    splits_contexts: bool = False  # decode context parallelism
    microbatches: bool = False
    other_decode_library: str | None = None
    replaced_code: str | None = None  # a method of the layer, by another plugin

    drafts: int = 0
    unknown_drafter: str | None = None  # in words
    verifies_all_drafts: bool = True
    verifier: str = "triton"  # or "cuda": the host's kernel for drafts, without rings

    wish: Wish = "unsaid"
    window: int = 16  # entries that a ring holds between folds
    is_plainly_deployed: bool = True  # one node, and the host's own workers and scheduler
    connector: str | None = None  # one that might read a slot between its folds
    chooses_a_kernel: bool = False  # for decoding, in the environment
    refusal: str | None = None  # of the flag for rings, which we do not lift
    lifted_refusal: str | None = None  # the same, where only ours can stand in
    drafts_rival: str | None = None  # the host's own replay of these drafts, in tuning tables
