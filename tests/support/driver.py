"""Drives a real vLLM engine in this process, step by step."""

import random

import vllm

VOCABULARY = 256


def _logprobs_of(step, row):
    """From 0.36 on, a step's lie together."""
    output = step.outputs[row]
    own = (
        output.new_logprobs
        if hasattr(output, "new_logprobs")
        else step.packed_logprobs.slice_request(row)
    )
    return [float(token[0]) for token in own.logprobs[: len(output.new_token_ids)]]


class Driver:
    def __init__(self, model, options):
        self.engine = vllm.LLM(model, **options).llm_engine
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.block = self.scheduler.cache_config.block_size
        always_drafts = options.get("speculative_config", {}).get("method") == "mtp"
        self.step_tokens = 1 + self.engine.vllm_config.num_speculative_tokens
        self.decode_tokens = self.step_tokens if always_drafts else 1
        self.random, self.outputs, self.tokens_at_once = random.Random(0), {}, [0] * 17

    def prompt(self, length):
        return self.random.choices(range(VOCABULARY), k=length)

    def add(self, prompt, tokens, **more):
        name = str(self.random.random())
        options = vllm.SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=0, **more
        )
        ranked = self.engine.vllm_config.scheduler_config.policy == "priority"
        priority = int(name[-1]) if ranked else 0
        self.engine.add_request(name, {"prompt_token_ids": prompt}, options, priority=priority)
        return name

    def run(self, steps=10_000):
        for _ in range(steps):
            if not self.engine.has_unfinished_requests():
                break
            for output in self.engine.step():
                known = self.outputs.get(output.request_id, {"tokens": []})["tokens"]
                answer = output.outputs[0]
                pairs = zip(answer.token_ids, answer.logprobs, strict=True)
                self.outputs[output.request_id] = {
                    "prompt": list(output.prompt_token_ids),
                    "tokens": list(answer.token_ids),
                    "logprobs": [step[token].logprob for token, step in pairs],
                    "cached": output.num_cached_tokens,
                }
                self.tokens_at_once[len(answer.token_ids) - len(known)] += 1

    def take_turns(self, turns, tokens=12):
        """Sessions with streaming input. Each turn gives the length of each one's next input.

        It works below the output processor, which would join the turns.
        """
        engine, core = self.engine, self.engine.engine_core
        texts = {f"{self.random.random()}": [] for _ in turns[0]}
        options = vllm.SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=0
        )
        for turn, lengths in enumerate(turns):
            for name, length in zip(texts, lengths, strict=True):
                prompt = {"prompt_token_ids": (more := self.prompt(length))}
                inputs = name, prompt, options, ("generate",)
                texts[name] = texts[name][:-1] + more  # vLLM drops the last token that it sampled
                self.outputs[name, turn] = {"prompt": texts[name][:], "tokens": [], "logprobs": []}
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
