"""Drives a real vLLM engine in this process, step by step."""

import contextlib
import importlib
import random
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypedDict

from . import extras

VOCABULARY = 256  # prompts use only the first tokens
_FEW_BLOCKS = 100
_LOOK_UP = "ngram", "suffix"  # methods that draft only where the text repeats itself


class Answer(TypedDict):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]  # of those tokens, unless the request had `logprobs=None`
    cached: int
    extra: str | None  # what else the request had: a key of `extras.MAKERS`


def _sampling(**fields: Any) -> Any:
    defaults = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": 0}
    return importlib.import_module("vllm").SamplingParams(**defaults | fields)


def _logprobs_of(step: Any, row: int) -> list[float]:
    """From 0.36 on, a step's lie together."""
    output = step.outputs[row]
    is_apart = hasattr(output, "new_logprobs")
    own = output.new_logprobs if is_apart else step.packed_logprobs.slice_request(row)
    return [float(token[0]) for token in own.logprobs[: len(output.new_token_ids)]]


class Driver:
    def __init__(self, engine: Any):
        self.engine, self.config = engine, engine.vllm_config
        self.scheduler = engine.engine_core.engine_core.scheduler
        # The config has a drafter's shorter blocks, and lacks what other processes have changed.
        cache = self.scheduler.cache_config
        self.block: int = (self.scheduler if cache.enable_prefix_caching else cache).block_size
        always_drafts = getattr(self.config.speculative_config, "method", "ngram") not in _LOOK_UP
        self.step_tokens: int = 1 + self.config.num_speculative_tokens
        self.decode_tokens = self.step_tokens if always_drafts else 1
        self.random, self.tokens_at_once = random.Random(0), [0] * 17
        self.outputs: dict[Hashable, Answer] = {}
        self._asked: dict[str, tuple[list[int], str | None]] = {}

    def prompt(self, length: int) -> list[int]:
        return self.random.choices(range(VOCABULARY), k=length)

    def _send(self, prompt: list[int], extra: str | None, sampling: Any) -> str:
        name = str(self.random.random())
        more = extras.MAKERS[extra](self.config) if extra else extras.Extra()
        ranked = self.config.scheduler_config.policy == "priority"
        given = {"prompt_token_ids": [*more.tokens, *prompt], **more.inputs}
        options = {"priority": int(name[-1]) if ranked else 0, "lora_request": more.adapter}
        self.engine.add_request(name, given, sampling, **options)
        self._asked[name] = prompt, extra
        return name

    def add(self, prompt: list[int], tokens: int, extra: str | None = None, **sampling: Any) -> str:
        return self._send(prompt, extra, _sampling(max_tokens=tokens, **sampling))

    def _outputs(self, steps: int) -> Iterator[Any]:
        for _ in range(steps):
            if not self.engine.has_unfinished_requests():
                break
            yield from self.engine.step()

    def run(self, steps: int = 10_000) -> None:
        for output in self._outputs(steps):
            name, answer = output.request_id, output.outputs[0]
            known = len(self.outputs[name]["tokens"]) if name in self.outputs else 0
            pairs = zip(answer.token_ids, answer.logprobs, strict=True) if answer.logprobs else ()
            prompt, extra = self._asked[name]
            self.outputs[name] = {
                "prompt": list(prompt),
                "tokens": list(answer.token_ids),
                "logprobs": [step[token].logprob for token, step in pairs],
                "cached": output.num_cached_tokens,
                "extra": extra,
            }
            self.tokens_at_once[min(len(answer.token_ids) - known, 16)] += 1

    def errors_of(self, answers: Sequence[Answer]) -> list[float]:
        """Each token's, in log-probability, against one pass of this engine over the whole text."""
        asked, errors = {}, []
        for answer in filter(lambda answer: answer["tokens"], answers):
            sampling = _sampling(max_tokens=1, prompt_logprobs=0)
            asked[self._send(answer["prompt"] + answer["tokens"], answer["extra"], sampling)] = (
                answer
            )
        for output in self._outputs(100_000):
            if output.finished:
                answer = asked[output.request_id]
                steps = output.prompt_logprobs[-len(answer["tokens"]) :]
                found = zip(steps, answer["tokens"], answer["logprobs"], strict=True)
                errors += [abs(step[token].logprob - given) for step, token, given in found]
        return errors

    @contextlib.contextmanager
    def short_of_blocks(self) -> Iterator[None]:
        pool = self.scheduler.kv_cache_manager.block_pool
        taken = pool.get_new_blocks(max(pool.get_num_free_blocks() - _FEW_BLOCKS, 0))
        try:
            yield
        finally:
            pool.free_blocks(taken)

    def take_turns(self, turns: Sequence[Sequence[int]], tokens: int = 12) -> None:
        """Sessions with streaming input. Each turn gives the length of each one's next input.

        It works below the output processor, which would join the turns.
        """
        engine, core = self.engine, self.engine.engine_core
        texts: dict[str, list[int]] = {f"{self.random.random()}": [] for _ in turns[0]}
        for turn, lengths in enumerate(turns):
            for name, length in zip(texts, lengths, strict=True):
                prompt = {"prompt_token_ids": (more := self.prompt(length))}
                inputs = name, prompt, _sampling(max_tokens=tokens), ("generate",)
                texts[name] = texts[name][:-1] + more  # vLLM drops the last token that it sampled
                self.outputs[name, turn] = Answer(
                    prompt=texts[name][:], tokens=[], logprobs=[], cached=0, extra=None
                )
                core.add_request(engine.input_processor.process_inputs(*inputs, resumable=True))
            for _ in range(tokens + 8):
                for row, output in enumerate((step := core.get_output()).outputs):
                    found = self.outputs[output.request_id, turn]
                    found["tokens"] += output.new_token_ids
                    found["logprobs"] += _logprobs_of(step, row)
                    texts[output.request_id] += output.new_token_ids
        core.abort_requests(list(texts))
        for _ in range(3):
            core.get_output()
