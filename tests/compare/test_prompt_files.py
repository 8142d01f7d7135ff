"""Files of prompts, as people save them."""

import json
import subprocess
import sys

import pytest

from gdn_patch.compare import prompt_files, sample
from gdn_patch.compare.sample import Sample
from gdn_patch.compare.setups import Reading
from gdn_patch.compare.traffic import FilePrompts
from gdn_patch.errors import PatchError
from support.envs import ROOT

TWO = 'Say "hi", then;\nstop', "Grüße"
PLAIN = [{"prompt": text} for text in TWO]
MODEL = Reading({}, "", 1000, 1000, ["messages", "tools", "stream"], ["prompt", "max_tokens"])


def chat(question, system=None):
    told = [{"role": "system", "content": system}] * bool(system)
    return {"messages": [*told, {"role": "user", "content": question}]}


def lines(*entries):
    return "\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries) + "\n"


def talk(*turns):
    return {"conversations": [{"from": who, "value": text} for who, text in turns]}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Sample.read(tmp_path / name)


def bodies(found):
    in_order = sorted(found.kept, key=lambda kept: int(kept[0].split()[1]))
    return [json.loads(text) for _, text in in_order]


QUOTED = '"Say ""hi"", then;\nstop"'
FILES = {
    "a.jsonl": (lines(*TWO), PLAIN),
    "a.ndjson": (lines(*PLAIN), PLAIN),
    "lines.json": (lines(*PLAIN), PLAIN),
    "json.txt": (lines(*PLAIN), PLAIN),
    "list.jsonl": (json.dumps(PLAIN, indent=1), PLAIN),
    "one.json": (json.dumps(chat("?"), indent=1), [chat("?")]),
    "strings.json": (json.dumps(TWO), PLAIN),
    "a.txt": (
        "one, text, or two and more\n\n{two\u2028}\n",
        ["one, text, or two and more", "{two\u2028}"],
    ),
    "no suffix": ("[INST] one\n", ["[INST] one"]),
    "one column.csv": (f"Prompt\n{QUOTED}\n\nGrüße\n", PLAIN),
    "unquoted.csv": ("prompt\none, two\n3\n", ["one, two", "3"]),
    **{
        f"{name}.{suffix}": (
            f"My prompts{mark}\n\nprompt{mark}top_k\n{QUOTED}{mark}5\n{mark}\nGrüße{mark}\n",
            [{"top_k": 5} | PLAIN[0], PLAIN[1]],
        )
        for name, mark, suffix in [("a", ",", "csv"), ("b", ";", "csv"), ("c", "\t", "tsv")]
    },
    "table.txt": ("system\tquestion\nBe brief\tWhy?\n", [chat("Why?", "Be brief")]),
    "custom.jsonl": (
        lines({"prompt": 12, "output_tokens": 9.0}),
        [{"prompt": "12", "max_tokens": 9}],
    ),
    "spec bench.jsonl": (lines({"turns": ["Why?"]}), [chat("Why?")]),
    "tokens.jsonl": (lines({"prompt_token_ids": [1, 2]}), [{"prompt": [1, 2]}]),
    "batch.jsonl": (
        lines({"custom_id": "1", "url": "/v1/chat/completions", "body": chat("?") | {"seed": 0}}),
        [chat("?") | {"seed": 0}],
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_bom_crlf_and_empty_rows_change_nothing(tmp_path, name):
    text, expected = FILES[name]
    expected = [{"prompt": each} if isinstance(each, str) else each for each in expected]
    for saved in (text, f"\ufeff{text}\n \n".replace("\n", "\r\n"), f"\n{text}".rstrip("\n")):
        assert bodies(read(tmp_path, name, saved)) == expected


def test_all_that_is_not_sent_is_named(tmp_path):
    entries = [
        talk(("system", "Be brief"), ("human", "Why?"), ("gpt", "So.")) | {"id": 7},
        talk(),
        talk(("gpt", "Hello"), ("human", "How?")),
        {"url": "/v1/embeddings", "body": {"input": "a"}},
        chat("Who?") | {"tools": [{}], "stream": False},
    ]
    prompts = FilePrompts(found := read(tmp_path, "sharegpt.json", json.dumps(entries)))
    sent = [next(user).body for user in prompts.users("", 3, MODEL)]
    assert all(body.pop("cache_salt") for body in sent) and found.total == 3
    assert all(
        x in sent for x in (chat("Why?", "Be brief"), chat("How?"), chat("Who?") | {"tools": [{}]})
    )
    assert prompts.notes(MODEL) == [
        "Skipped entries without a question: 1 (entry 2).",
        "Skipped entries for another path than completions or chat: 1 (entry 4).",
        "Left out of the requests: all after a talk's first question, id, stream.",
    ]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", "\n \n", "holds no prompt"),
        ("a.json", "[]", "holds no prompt"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.csv", "prompt\nGrüße".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", '"fine"\n{', "a.jsonl, line 2, is not JSON"),
        ("a.json", '["fine", {"prom', "not JSON in UTF-8 after its first 1 entries"),
        ("a.json", '["fine", {"words": "?"}]', "entry 2, is no request"),
        ("a.json", '{"prompts": ["a", "b"]}', "line 1, is no request"),
        ("burstgpt.csv", "Timestamp,Request tokens\n1,5\n", "no column of prompts"),
        ("a.csv", "id,prompt\n1,one, two\n", "line 2, is no row of a table"),
        ("a.csv", 'id,prompt\n1,"one\n', "line 2, is no row of a table"),
        ("a.yaml", "- one\n", "does not read"),
        ("a.txt", "- prompt: one\n", "does not read"),
        ("a.parquet", "PAR1", "does not read"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, name, content, said):
    with pytest.raises(PatchError, match=said) as refusal:
        read(tmp_path, name, content)
    assert name in str(refusal.value)


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.jsonl"])
def test_one_entry_has_a_limit(tmp_path, name):
    huge = json.dumps("a" * (prompt_files.LARGEST_ENTRY + (1 << 18)))
    with pytest.raises(PatchError, match="limit of 4 MiB"):
        read(tmp_path, name, f"[{huge}]" if name == "a.json" else huge)


def test_a_file_with_too_many_requests_is_sampled_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MOST_REQUESTS", 200)
    found = read(tmp_path, "a.txt", "\n".join(map(str, range(10_000))))
    assert 4500 < sum(int(body["prompt"]) for body in bodies(found)) / 200 < 5500
    assert FilePrompts(found).notes(MODEL) == ["A random 200 of the 10000 requests are used."]


def test_a_gigabyte_takes_under_500_megabytes():
    program = """
import pathlib
from gdn_patch.compare.sample import Sample
found = Sample.read(pathlib.Path("/dev/stdin"))
print(found.total, pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    entry = json.dumps({"prompt": "word " * 20_000}).encode()
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, **pipes) as reader:
        reader.stdin.writelines([b"[", *[entry, b","] * 10_000, entry, b"]"])
        total, kilobytes = map(int, reader.communicate()[0].split())
    assert total == 10_001 and kilobytes < 300_000


@pytest.mark.parametrize("length", ["1200", "1.200", "1,200", "1 200", "1200.0"])
def test_numbers_as_a_spreadsheet_writes_them(tmp_path, length):
    (path := tmp_path / "a.csv").write_text(f"Prompt;Top P;Max Tokens\nHi;0,125;{length}\nHo;1;1.5")
    found = Sample.read(path)
    assert [json.loads(text) for _, text in found.kept] == [
        {"prompt": "Hi", "top_p": 0.125, "max_tokens": 1200}
    ]
    assert [skips.first for skips in found.skipped.values()] == [["line 3"]]
