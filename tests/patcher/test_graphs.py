"""When the prefill graphs are raised. tests/engine has the real engine."""

import logging
import sys
from types import SimpleNamespace

import pytest
import torch

from gdn_patch.hosts import vllm
from gdn_patch.server import fallback
from gdn_patch.server.seam import Loaded
from gdn_patch.server.vllm import graphs

ROW, GIB = vllm.VLLM.rows[-1], 1 << 30
STOCK = [1, 2, 256, 512]


def settle(config):
    compilation = config.compilation_config
    compilation.cudagraph_capture_sizes = sizes = list(config.stock_sizes)
    compilation.prefill_cudagraph_capture_token_sizes = list(sizes)
    compilation.max_cudagraph_capture_size = max(sizes, default=0)
    compilation.max_prefill_cudagraph_capture_tokens = max(sizes, default=0)


def mixed(mode):
    return SimpleNamespace(mixed_mode=lambda: SimpleNamespace(name=mode))


def build_flash_metadata(builder, compilation):
    builder.compilation_config = compilation
    builder.max_cudagraph_size = compilation.max_cudagraph_capture_size


@pytest.fixture
def start(monkeypatch, caplog):
    """Gives the sizes that a worker captures, and the bytes left for its cache. PART__FIELD=..."""

    def define(role, method, function):
        name = ROW.modules[role]
        owner = type("Host", (SimpleNamespace,), {method: function, "__module__": name})
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__name__=name, Host=owner))
        return owner

    def run(stock=STOCK, for_cache=50 * GIB, free=60 * GIB, gains=True, **changes):
        def measure(worker):
            assert config.compilation_config.cudagraph_capture_sizes == stock
            return for_cache

        config = define("config", vllm.GRAPH_SIZES, settle)(
            stock_sizes=stock, num_speculative_tokens=0
        )
        worker = define("worker", vllm.MEMORY, measure)(vllm_config=config, device=None)
        layer = SimpleNamespace(**{vllm.DECODE: None}, vllm_config=config)
        layer.get_state_shape, layer.get_state_dtype = lambda: [(1 << 19,)], lambda: [torch.float32]
        parts = {
            "compilation": dict.fromkeys((*graphs._SIZE_SETTINGS, *graphs._DECODE_SETTINGS))
            | {"cudagraph_mode": mixed("PIECEWISE")}
            | {"static_forward_context": {"0": layer}},
            "parallel": {"worker_cls": "auto", "distributed_executor_backend": "uni"}
            | {"nnodes": 1, "data_parallel_size": 1, "data_parallel_size_local": 1},
            "scheduler": {"max_num_batched_tokens": 8192, "max_num_seqs": 256},
            "cache": dict.fromkeys(("kv_cache_memory_bytes", "num_gpu_blocks_override"))
            | {"enable_extensible_kv_cache": False, "cache_dtype": "auto"},
            "model": {"hf_text_config": SimpleNamespace(linear_num_value_heads=32)}
            | {"max_model_len": 4096, "dtype": torch.bfloat16, "get_head_size": lambda: 256}
            | {"get_num_kv_heads": lambda _: 4, "get_num_layers_by_block_type": lambda *_: 8},
        }
        for key, value in changes.items():
            part, field = key.split("__")
            parts[part][field] = value
        vars(config).update({f"{part}_config": SimpleNamespace(**x) for part, x in parts.items()})
        world = SimpleNamespace(get_world_group=lambda: SimpleNamespace(world_size=1))
        monkeypatch.setitem(sys.modules, "vllm.distributed", world)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, free))
        builder = type("Builder", (), {"__init__": build_flash_metadata})
        flash = SimpleNamespace(**{vllm.FLASH_METADATA: builder})
        monkeypatch.setitem(sys.modules, ROW.modules["flash attention"], flash)
        graphs.attach(Loaded(vllm.VLLM, ROW, [], {}))
        getattr(config, vllm.GRAPH_SIZES)()
        graphs.watch_memory(ROW, lambda *_: gains)
        left, compilation = getattr(worker, vllm.MEMORY)(), config.compilation_config
        sizes = compilation.prefill_cudagraph_capture_token_sizes
        assert compilation.cudagraph_capture_sizes == sizes
        assert compilation.max_cudagraph_capture_size == max(sizes, default=0)
        run.attention = builder(compilation)
        return sizes, left

    caplog.set_level(logging.INFO)
    fallback.forget()
    yield run
    fallback.forget()


def test_default_sizes_are_raised_and_paid_for_by_the_cache(start, caplog):
    assert start() == ([*STOCK, *range(640, 2049, 128)], 50 * GIB - graphs.COST_BYTES)
    assert "raises the prefill graphs from 512 to 2048 tokens" in caplog.text


@pytest.mark.parametrize(
    ("changes", "splits_up_to", "widest_decode"),
    [
        ({}, 512, 512),
        ({"stock": [1, 1024]}, 1024, 1024),
        ({"compilation__cudagraph_mode": mixed("FULL")}, 2048, None),
        ({"gains": False}, 512, None),
    ],
)
def test_attention_takes_scratch_for_full_graphs_only(start, changes, splits_up_to, widest_decode):
    start(**changes)
    assert start.attention.max_cudagraph_size == splits_up_to
    assert start.attention.compilation_config.max_decode_cudagraph_capture_tokens == widest_decode


def test_no_graph_is_larger_than_a_step_and_a_fixed_cache_keeps_its_size(start):
    found = start(scheduler__max_num_batched_tokens=700, cache__kv_cache_memory_bytes=50 * GIB)
    assert found == ([*STOCK, 640], 50 * GIB)


@pytest.mark.parametrize(
    "changes",
    [
        {"compilation__max_cudagraph_capture_size": 512},
        {"compilation__prefill_cudagraph_capture_token_sizes": STOCK},
        {"compilation__max_decode_cudagraph_capture_requests": 8},
        {"compilation__cudagraph_mode": SimpleNamespace(mixed_mode=lambda: False)},
        {"stock": []},
        {"stock": [1, 8192]},
        {"model__hf_text_config": SimpleNamespace()},
        {"parallel__nnodes": 2},
        {"parallel__data_parallel_size": 2},
        {"parallel__worker_cls": "my.Worker"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_users_choice_a_larger_default_and_other_set_ups_stay(start, caplog, changes):
    assert start(**changes) == (changes.get("stock", STOCK), 50 * GIB) and not caplog.text


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"gains": False}, "no figures"),
        ({"for_cache": 3 * GIB}, "to spare"),
        ({"model__max_model_len": 1_550_000}, "to spare"),
        ({"scheduler__max_num_seqs": 3000}, "to spare"),
        ({"cache__kv_cache_memory_bytes": 50 * GIB, "free": 52 * GIB}, "to spare"),
        ({"model__get_head_size": lambda: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_a_worker_that_cannot_afford_them_starts_as_stock(start, caplog, changes, said):
    assert start(**changes) == (STOCK, changes.get("for_cache", 50 * GIB))
    assert "adds no prefill graphs" in caplog.text and said in caplog.text
