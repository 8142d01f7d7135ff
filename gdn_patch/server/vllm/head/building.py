"""Whether a worker gets a screened head, once it knows how large its cache will be."""

import weakref
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch

from .... import vllm_config
from ....calibration.needs import Need
from ....features import HEAD
from ....hosts.vllm import names
from ....linear_layer import UnreadableError, require_class, require_off
from ....own_kernels import Gpu, kernels
from ....verdicts import UNDECIDED, Verdict
from ... import plugins
from ...core import head as policy
from ...core.head import Taken
from ...fallback import attempt
from ...routing import runs_triton, why_invariance_forbids
from ...states import STATES
from .. import host, workers
from ..decoder_layer import require_untouched
from ..facts import Start
from .shard import Shard, weight_of

if TYPE_CHECKING:
    from .sampling import Head

# By the model: its config, and what came of it
_OUTCOMES: "weakref.WeakKeyDictionary[Any, tuple[Any, Verdict]]" = weakref.WeakKeyDictionary()


def _off(why: str) -> Verdict:
    return Verdict("off", why, warns=policy.is_asked())


def _unserved_setting(config: Any) -> str | None:
    model, parallel = config.model_config, config.parallel_config
    stages = max(parallel.pipeline_parallel_size, parallel.prefill_context_parallel_size)
    may_lack_us = parallel.tensor_parallel_size > 1 and not workers.are_all_ours(config)
    unasked, overriding = not policy.is_asked(), f"{policy.SWITCH}=1 overrides that"
    given = {
        "it is for Qwen3.5 and Qwen3-Next": not host.is_served(config),
        "the model generates nothing": model.runner_type != "generate",
        "it reads only 16-bit heads": model.dtype.itemsize != 2,
        "it does not serve LoRA": config.lora_config,
        "it does not serve pipeline stages, or prompts split over ranks": stages > 1,
        "a logits processor needs all logits": model.logits_processors,
        f"its copies would stay on the GPU in a sleep. {overriding}": (
            model.enable_sleep_mode and unasked
        ),
        f"several ranks need one node and vLLM's own workers. {overriding}": (
            may_lack_us and unasked
        ),
    }
    return why_invariance_forbids() or next((why for why, holds in given.items() if holds), None)


def _shape(config: Any) -> "kernels.head.schedules.Shape":
    sizes = vllm_config.checkpoint(config, names.HEAD_SIZES)["sizes"]
    vocabulary, C = map(sizes.get, names.HEAD_SIZES)
    ranks = config.parallel_config.tensor_parallel_size
    return kernels.head.schedules.Shape(vocabulary // ranks, C)


def _picks_drafts(config: Any) -> bool:
    """Only the best of the target's own head, with no use for the other logits."""
    if not (speculation := config.speculative_config) or speculation.method != "mtp":
        return False
    is_sure = speculation.draft_sample_method != "probabilistic"
    others = speculation.draft_lm_head_quantization, speculation.enable_adaptive_verification
    return is_sure and not any(others)


def _lm_head_of(model: Any) -> Any:
    """If the logits are its plain product."""
    text = getattr(model, "language_model", model)
    reviewed = [STATES.row.modules[role] for role in names.LOGITS_ROLES]
    if any(type(each).compute_logits.__module__ not in reviewed for each in (model, text)):
        raise UnreadableError(f"it does not read a {type(model).__name__}")
    require_class(processor := text.logits_processor, "LogitsProcessor")
    require_off(processor, ("soft_cap", "logits_as_input"))
    require_untouched(processor, "_get_logits", "_apply_head")
    weight_of(text.lm_head)
    if processor.scale != 1 or processor.org_vocab_size != text.lm_head.org_vocab_size:
        raise UnreadableError("the model scales or cuts its logits")
    return text.lm_head


def _require_plain_sampling(runner: Any) -> None:
    require_class(runner, "GPUModelRunner")
    if type(runner).__module__ != STATES.row.modules["runner"]:
        raise UnreadableError("it needs vLLM's newer model runner")
    require_off(runner, ("batch_sharder", "masked_token_ids"))
    require_class(sampler := runner.sampler, "Sampler")
    require_off(sampler, ("compute_nans", "trace_replay_state", "return_sampling_mask"))
    if [type(each).__name__ for each in sampler.logits_processors] != [*names.PROCESSORS.values()]:
        raise UnreadableError("a logits processor needs all logits")
    skipped = [
        plugins.methods(runner, "sample"),
        plugins.methods(runner.model, "compute_logits"),
        plugins.methods(runner.model_state, "compute_sample_logits"),
        plugins.methods(sampler, "__call__", "sample", "apply_sampling_params", "_sample_random"),
    ]
    if verifier := runner.rejection_sampler:
        require_class(verifier, "RejectionSampler")
        skipped.append(plugins.methods(verifier, "__call__", "_verify"))
    if name := next(filter(None, map(plugins.first_replaced, skipped)), None):
        raise UnreadableError(f"other code has replaced {name}")


def _shares_the_head(runner: Any, lm_head: Any) -> bool:
    drafter = runner.speculator
    skipped = plugins.methods(drafter, "sample_draft", "compute_draft_logits")
    return getattr(drafter.model, "lm_head", None) is lm_head and not plugins.first_replaced(
        skipped
    )


@torch.inference_mode()
def _build(worker: Any, for_cache: int) -> "Head | Verdict":
    config, runner = worker.vllm_config, worker.model_runner
    if not runs_triton(worker.device):
        return _off("it needs a GPU")
    try:
        _require_plain_sampling(runner)
        lm_head = _lm_head_of(runner.model)
    except UnreadableError as why:
        return _off(str(why))
    shape, gpu = _shape(config), kernels.launch.gpu_of(worker.device)
    wins = policy.wins(shape, gpu, _picks_drafts(config) and _shares_the_head(runner, lm_head))
    if not wins.sampled:
        return policy.verdict(shape, gpu, wins)
    taken = policy.within_memory(shape, wins, for_cache, workers.spare_bytes(worker, for_cache))
    if isinstance(taken, Verdict):
        return taken
    from .sampling import Head

    head = Head(runner, Shard(lm_head, taken), taken)
    head.compile(runner)
    return head


def _by_all_ranks(taken: Taken) -> Taken:
    """Ours and stock exchange different things, so all ranks must choose alike."""
    votes = (workers.unanimous([n in own for n in policy.SIZES], "tp") for own in taken)
    return Taken(*(frozenset(compress(policy.SIZES, each)) for each in votes))


def settle(worker: Any, for_cache: int) -> int:
    """Gives the bytes that are left for the cache."""
    config, runner = worker.vllm_config, worker.model_runner
    if HEAD.name in STATES.refused or _unserved_setting(config):
        return for_cache
    # Each rank votes, even after an error.
    built = attempt(HEAD, _build, worker, for_cache) or _off("it failed, as logged above")
    taken = _by_all_ranks(
        Taken(frozenset(), frozenset()) if isinstance(built, Verdict) else built.taken
    )
    if isinstance(built, Verdict) or not taken.sampled:
        found = built if isinstance(built, Verdict) else _off("another rank cannot run it")
    else:
        from .sampling import start

        shape = _shape(config)
        for_cache = workers.cache_without(config, for_cache, policy.cost_bytes(shape, built.taken))
        built.taken = taken
        start(runner, built)
        found = policy.verdict(shape, kernels.launch.gpu_of(worker.device), taken)
    _OUTCOMES[runner.model] = config.model_config, found
    del built
    torch.cuda.empty_cache()  # what the copies were built in
    return for_cache


def needs(start: Start, gpu: Gpu) -> list[Need]:
    config = start.config
    return (
        []
        if _unserved_setting(config)
        else policy.needs(_shape(config), gpu, _picks_drafts(config))
    )


def decide(start: Start, gpu: Gpu | None) -> Verdict | None:
    """None before the release that first has it."""
    config = start.config
    if HEAD not in host.release().relies_on:
        return None
    if HEAD.name in STATES.refused:
        return UNDECIDED  # which the refusal overrules
    if why := _unserved_setting(config):
        return _off(why)
    if start.is_running:
        own = (found for model, found in _OUTCOMES.values() if model is config.model_config)
        return next(own, _off("vLLM did not measure its memory"))
    return policy.forecast(_shape(config), gpu, _picks_drafts(config)) if gpu else UNDECIDED
