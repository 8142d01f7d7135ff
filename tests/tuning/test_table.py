"""The stored format, and who gets which schedules."""

import json
import math
import os
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gdn_decode import tuning
from gdn_decode.attention.prefixes.schedules import ONE as PREFIXES
from gdn_decode.attention.schedules import Schedule as Attending
from gdn_decode.delta_rule.schedule import Key, Schedule
from gdn_decode.packed.schedules import PLAIN
from gdn_decode.schedule import H100, Gpu
from gdn_decode.tuning import VARIANTS, Comparison, Entry, always
from gdn_patch.errors import PatchError
from gdn_patch.measure import bench, machine
from gdn_patch.measure.attention.layer import Layer as AttentionLayer
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.tune import store
from support import example_op, records
from support.envs import ROOT
from support.numerics import BF16
from support.tables import SLOW, table

RTX, SHAPE, SIZES = Gpu("cuda", 89, 32, "RTX 4090"), Layer().shape, (16, 32, 128, 128)

FORMAT_1 = b"""{"format": 1, "entries": [
{"gpu": "RTX 4090", "H": 16, "HV": 32, "K": 128, "V": 128, "state": "float32", "kernel": "replay",
 "hosts": {"vllm": {"version": "0.35.0", "ours_runs": [[512, true], [null, false]]}},
 "ladder": [[90, {"rows": 16, "tiles": 2, "warps": 1, "lanes": 8, "spare": 2}],
            [null, {"rows": 32, "tiles": 1, "warps": 1, "lanes": 8, "registers": 128}]]}
]}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_opens_however_it_was_saved(path, encoding):
    path.write_bytes(FORMAT_1.decode().replace("\n", "\r\n").encode(encoding))
    assert VARIANTS["replay"].schedules(SHAPE, RTX) == (
        (90, Schedule(16, 2, 1, lanes=8, spare=2)),
        (math.inf, Schedule(32, 1, 1, lanes=8, registers=128)),
    )
    assert VARIANTS["replay"].ours_runs(SHAPE, RTX, "vllm") == ((512, True), (math.inf, False))
    assert tuning.decode(tuning.encode(tuning.users())) == tuning.users()


def test_an_entry_holds_only_for_its_gpu_shape_and_host(path):
    store.save(table(RTX.name, SIZES, tokens=always(True)))
    assert VARIANTS["tokens"].schedules(SHAPE, RTX) == always(SLOW)
    assert PLAIN.origin(SHAPE, RTX) == f"your table: {path}"
    assert VARIANTS["tokens"].ours_runs(SHAPE, RTX, "sglang") == always(False)
    for shape, gpu in [
        (SHAPE._replace(HV=16), RTX),
        (SHAPE._replace(state_dtype=BF16), RTX),
        (SHAPE, RTX._replace(name="L40S")),
    ]:
        assert VARIANTS["tokens"].schedules(shape, gpu) != always(SLOW) and not PLAIN.origin(
            shape, gpu
        )
        assert VARIANTS["tokens"].ours_runs(shape, gpu, "vllm") == always(False)
        assert VARIANTS["packed"].ours_runs(shape, gpu, "vllm") == always(True)


@pytest.mark.parametrize("name", [H100, "NVIDIA H200"])
@pytest.mark.parametrize("layer", [Layer(4, 16), Layer(16, 64, state_dtype=BF16)], ids=str)
def test_the_defaults_cover_every_kernel(name, layer):
    gpu = Gpu("cuda", 90, 32, name)
    assert PLAIN.origin(SHAPE, gpu) == "its own defaults" and not PLAIN.origin(layer.shape, gpu)
    for kernel in (v.name for record in records.DELTA_RULE for v in record.variants_for(layer)):
        timed = name, kernel
        shipped = [e.ladder for k, e in tuning.shipped().items() if (k.gpu, k.kernel) == timed]
        assert VARIANTS[kernel].schedules(layer.shape, gpu) in shipped
    assert VARIANTS["tokens"].ours_runs(replace(layer, K=96).shape, gpu, "vllm") == always(False)


def test_other_hoppers_borrow_the_h100s_but_count_as_not_measured():
    h20, h100 = Gpu("cuda", 90, 32, "NVIDIA H20"), Gpu("cuda", 90, 32, H100)
    assert VARIANTS["replay"].schedules(SHAPE, h20) == VARIANTS["replay"].schedules(SHAPE, h100)
    assert not PLAIN.origin(SHAPE, h20)
    for shape, gpu in ((SHAPE, h20), (SHAPE._replace(H=8, HV=16), h100)):
        assert VARIANTS["step"].ours_runs(shape, gpu, "vllm") == always(False)


def test_a_users_report_ships_as_it_is_and_names_only_their_gpu(path, monkeypatch):
    store.save(table(RTX.name, SIZES, tokens=always(True)) | table("another", SIZES))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: RTX.name)
    report = json.dumps({"format": bench.FORMAT, "cells": [], "entries": machine.own_entries()})
    assert "another" not in report
    (path.parent / "defaults-rtx-4090.json").write_text(report)
    monkeypatch.setattr(tuning, "__file__", str(path))
    assert tuning.shipped.__wrapped__() == table(RTX.name, SIZES, tokens=always(True))


def test_a_gpu_gets_only_the_options_that_it_has():
    fancy = Schedule(32, 1, 4, True, True, registers=80)
    assert PLAIN.runnable(fancy, Gpu("cuda", 121, 32)) == fancy
    assert PLAIN.runnable(fancy, RTX) == Schedule(32, 1, 4, registers=80)
    assert PLAIN.runnable(fancy, Gpu("hip", "gfx942", 64)) == Schedule(32, 1, 4)


DAMAGE = {
    "empty": b"",
    "cut off": FORMAT_1[:200],
    "binary": bytes(range(256)),
    "a list": b"[1]",
    "deep": b"[" * 100_000,
    "newer": FORMAT_1.replace(b'"format": 1', b'"format": 3'),
    "no such tile": FORMAT_1.replace(b'"rows": 32', b'"rows": 24'),
    "too few rows": FORMAT_1.replace(b'"rows": 32', b'"rows": 8'),
    "a data race": FORMAT_1.replace(b'"spare": 2', b'"prefetch": true, "dependent_launch": true'),
    "two families": FORMAT_1.replace(b'"tiles": 2, "warps": 1', b'"tiles": 2, "warps": 2'),
    "no last range": FORMAT_1.replace(b"[null, {", b"[900, {"),
    "half a group": FORMAT_1.replace(b'"replay"', b'"tokens"'),
}


@pytest.mark.parametrize("damage", [*DAMAGE, "missing", "a folder"])
def test_a_damaged_table_gives_one_warning_and_the_defaults(path, caplog, damage):
    if damage == "a folder":
        path.mkdir()
    elif damage != "missing":
        path.write_bytes(DAMAGE[damage])
    for kernel in ("packed", "replay"):
        assert VARIANTS[kernel].schedules(SHAPE, RTX) == VARIANTS[kernel].schedules(
            SHAPE, RTX._replace(name="")
        )
    (warning,) = caplog.messages
    assert str(path) in warning and ("Upgrade" if damage == "newer" else "`tune`") in warning


def test_having_no_table_is_no_fault(tmp_path):
    assert tuning.load({"XDG_CACHE_HOME": str(tmp_path)}) == ({}, None)
    assert tuning.path({"XDG_CACHE_HOME": "/c"}).as_posix() == "/c/gdn-decode/tuning.json"


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@settings(max_examples=400)
@given(st.data(), st.sampled_from([None, True, -1, 0, 3, 16.0, 10**30, "", "x", [], [[]], {}]))
def test_no_change_to_a_table_raises_anything_but_value_error(data, value):
    stored = json.loads(FORMAT_1)
    owner, key = data.draw(st.sampled_from(list(places(stored))))
    owner[key] = value
    try:
        found = tuning.decode(json.dumps(stored).encode())
    except ValueError:
        return
    assert tuning.decode(tuning.encode(found)) == found


def test_saving_keeps_other_gpus_and_other_hosts(path):
    store.save(table("A100", SIZES))
    store.save(table(RTX.name, SIZES, packed=always(False)))
    store.save(table(RTX.name, SIZES, Schedule(16, 1, 2), host="sglang", packed=always(True)))
    assert table("A100", SIZES).items() <= tuning.users().items()
    assert tuning.users()[Key(RTX.name, *SIZES, "float32", "packed")] == Entry(
        always(Schedule(16, 1, 2)),
        {"vllm": Comparison("0.1", always(False)), "sglang": Comparison("0.1", always(True))},
    )


def test_what_a_later_release_stored_is_skipped_and_kept(path, caplog):
    later = json.loads(FORMAT_1) | {"notes": {"by": "a later release"}}
    later["entries"].append({"kernel": "sampling", "ladder": "of another form"})
    later["more_entries"] = [{"kernel": "logits", "top_k": 8}]
    unknown = [later["entries"][-1], *later["more_entries"]]
    path.write_text(json.dumps(later))
    assert tuning.users() == tuning.decode(FORMAT_1) and not caplog.messages
    store.save(table("A100", SIZES))
    saved = json.loads(path.read_bytes())
    assert saved.pop("entries")[:2] == unknown
    assert saved == {"format": 2, "notes": later["notes"]}


def test_an_operation_has_a_key_and_a_schedule_of_its_own(path):
    variant, chosen = example_op.SCALE, always(example_op.Schedule(512))
    store.save(table(RTX.name, SIZES) | {variant.key(64, RTX): Entry(chosen, {})})
    assert variant.schedules(64, RTX) == chosen != variant.schedules(128, RTX)
    (entry,) = (e for e in json.loads(path.read_bytes())["entries"] if e["kernel"] == variant.name)
    assert (entry["width"], entry["ladder"]) == (64, [[None, {"block": 512}]])


def test_the_shipped_table_is_as_tune_would_write_it():
    stored = (ROOT / "torch-ext/gdn_decode/defaults.json").read_bytes()
    assert tuning.encode(tuning.decode(stored)) == stored


def test_saving_loses_neither_a_damaged_table_nor_a_newer_one(path):
    for content in (b"first", b"second"):
        path.write_bytes(content)
        store.save({})
    assert [p.read_bytes() for p in sorted(path.parent.glob("*damaged*"))] == [b"first", b"second"]
    path.write_bytes(DAMAGE["newer"])
    with pytest.raises(PatchError, match="a newer gdn-decode"):
        store.save({})
    assert path.read_bytes() == DAMAGE["newer"]


def test_a_kill_while_saving_leaves_the_old_table(path, monkeypatch):
    path.write_bytes(FORMAT_1)
    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(os, "fsync", sys.exit)
        store.save(table("A100", SIZES))
    assert path.read_bytes() == FORMAT_1
    store.save({})
    assert list(path.parent.iterdir()) == [path] and tuning.users() == tuning.decode(FORMAT_1)


@pytest.mark.download
def test_status_points_to_tune_until_this_gpu_has_figures(make_env, path):
    env = make_env("0.35.0")
    tool = path.parent / "nvidia-smi"
    variables = {"PATH": f"{path.parent}:{os.environ['PATH']}"}

    def notes(gpu, **more):
        tool.write_text(f"#!/bin/sh\necho '{gpu}'\n")
        tool.chmod(0o755)
        return " ".join(env.status(expect=1, **variables, **more)["notes"])

    assert "no figures for the RTX 4090: a server calibrates" in notes(RTX.name)
    assert "`tune" not in notes(H100)
    path.write_bytes(FORMAT_1)
    assert "`tune" not in notes(RTX.name, GDN_DECODE_TUNING=str(path))
    env.relabel("0.35.1")
    assert "timed beside vLLM 0.35.0" in notes(RTX.name, GDN_DECODE_TUNING=str(path))
    path.write_bytes(b"{")
    assert "cannot use" in notes(RTX.name, GDN_DECODE_TUNING=str(path))


def test_a_file_of_weights_is_neither_read_nor_set_aside(path):
    with path.open("wb") as file:
        file.truncate(16 << 30)
    assert "no tuning table" in tuning.load()[1]
    with pytest.raises(OSError, match="no tuning table"):
        store.save({})
    path.unlink()


def test_shared_prefixes_may_mix_schedules_that_round_differently():
    ladder = tuning.Ranges(
        [(8, Attending(64, 32, 4, 5, 132)), (math.inf, Attending(128, 32, 8, 5, 132))]
    )
    key = PREFIXES.key(AttentionLayer().shape, Gpu("cuda", 90, 32, "any"))
    assert tuning.decode(tuning.encode({key: tuning.Entry(ladder, {})}))[key].ladder == ladder
