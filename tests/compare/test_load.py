"""The options, what the users send, and the arithmetic of the figures."""

import asyncio
import os
import queue
import signal
import time
from itertools import islice

import pytest

from gdn_patch.compare import client, setups
from gdn_patch.compare.command import LoadOptions
from gdn_patch.compare.load import (
    Answer,
    Figures,
    NoMeasureError,
    body_for,
    require_a_measure,
    summarise,
)
from gdn_patch.errors import PatchError
from gdn_patch.hosts.vllm import VLLM
from scripts.add_release import installed_copy

MODEL = setups.Reading({}, "qwen3_5_text", 1000, 16384, ["messages"], ["prompt", "max_tokens"])


def test_only_what_falls_into_the_window_counts():
    answers = [
        Answer(0, [(0.5, 1), (1.5, 3), (2.0, 1), (3.5, 1)]),
        Answer(1.25, [(1.5, 1), (1.75, 2)]),
        Answer(2.5),
    ]
    assert summarise(answers, 1, 3) == Figures(3.5, 250, 500, 1000)
    assert summarise(answers, 5, 6) == Figures(0, None, None, None)


def test_a_round_with_a_long_pause_or_few_tokens_is_no_measure():
    steady = [(tenth / 10, 1) for tenth in range(100)]
    require_a_measure([Answer(0, steady)], 0, 10)
    for pieces in (steady[:70], steady[30:], steady[:30] + steady[60:], steady[::20]):
        with pytest.raises(NoMeasureError):
            require_a_measure([Answer(0, pieces)], 0, 10)


def test_a_requests_own_fields_win():
    (load,) = LoadOptions("1").loads()
    assert body_for(load, {}, 1).items() >= {"temperature": 0, "ignore_eos": True}.items()
    own = {"temperature": 1, "max_tokens": 40, "min_tokens": 30, "ignore_eos": False}
    assert body_for(load, own, 1).items() >= own.items()
    assert body_for(load, own, 0.5).items() >= {"max_tokens": 20, "min_tokens": 20}.items()
    assert not body_for(load, {"response_format": {"type": "json_object"}}, 1)["ignore_eos"]


def asked(file, seed, count):
    (load,) = LoadOptions("1", str(file)).loads()
    return [request.body for request in islice(load.prompts.users(seed, 1, MODEL)[0], count)]


def test_each_round_samples_the_whole_file_alike_for_all_servers(tmp_path):
    (file := tmp_path / "sorted.txt").write_text("\n".join(map(str, range(1000))))
    first, again, second = ([int(b["prompt"]) for b in asked(file, s, 50)] for s in "aab")
    assert first == again and len({*first} & {*second}) < 10
    assert all(400 < sum(numbers) / 50 < 600 for numbers in (first, second))


def test_no_pass_through_a_file_hits_the_cache_of_another(tmp_path):
    (file := tmp_path / "two.txt").write_text("one\ntwo")
    first, second, third = (body["cache_salt"] for body in asked(file, "seed", 3))
    assert first == second != third


def test_agents_fit_into_the_servers_context():
    (load,) = LoadOptions(agents=True).loads()
    agents = load.prompts.fitted(MODEL, load.output_tokens)
    *_, oldest = agents.users("seed", load.users, MODEL)
    lengths = [len(next(oldest).body["prompt"])]
    lengths += [len(oldest.send([1] * 128).body["prompt"]) for _ in range(30)]
    assert 8192 < min(lengths) < 9300 and 15000 < max(lengths) <= MODEL.context - 128
    with pytest.raises(PatchError, match="Lower --shared-tokens"):
        load.prompts.fitted(MODEL._replace(context=9000), 128)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        *[({"prompt_tokens": text}, "--prompt-tokens") for text in ("0", "9-3", "1-", "many")],
        *[({"users": text}, "from 1 to 1000") for text in ("", "1,,2", "1001")],
        *[({"sampling": text}, "model, greedy, or JSON") for text in ("warm", "[1]", "{a: 1}")],
        ({"shared_tokens": 5}, "are for --agents"),
        ({"agents": True, "prompts": "file"}, "--agents makes random prompts"),
    ],
)
def test_bad_options_are_refused(options, said):
    with pytest.raises(PatchError, match=said):
        LoadOptions(**options).loads()


@pytest.mark.download
@pytest.mark.parametrize(
    ("changes", "flags", "refused"),
    [
        ({}, {}, [False, False]),
        ({}, {"speculative_config": {"method": "mtp"}}, [True, False]),
        ({}, {"spec_tokens": 8}, [True, True]),
        ({"model_type": "qwen3_next"}, {}, [True, True]),
        ({}, {"spec_tokens": 8, "use_replayssm": False}, [False, False]),
    ],
)
def test_stock_gets_replay_wherever_it_accepts_that(changes, flags, refused):
    reading = MODEL._replace(flags={"use_replayssm": True} | flags, **changes)
    releases = (installed_copy(VLLM, version) for version in ("0.35.0", "0.36.0"))
    assert [setups.stock_refuses_replay(reading, each) for each in releases] == refused


def test_ctrl_c_is_never_raised_inside_the_clients_code():
    seen = queue.Queue()

    async def work():
        try:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)
            await asyncio.sleep(60)
        except BaseException as error:  # as aiohttp's parser does
            seen.put(type(error))

    with pytest.raises(KeyboardInterrupt):
        client.run(work())
    assert seen.get(timeout=30) is asyncio.CancelledError
