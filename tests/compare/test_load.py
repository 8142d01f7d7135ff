"""Prompts, and the arithmetic of the figures."""

import json
from itertools import islice

import pytest

from gdn_patch.compare.load import Answer, Figures, summarise
from gdn_patch.compare.prompts import FilePrompts, RandomPrompts
from gdn_patch.errors import PatchError


def test_only_what_falls_into_the_window_counts():
    answers = [
        Answer(0, [(0.5, 1), (1.5, 3), (2.0, 1), (3.5, 1)]),
        Answer(1.25, [(1.5, 1), (1.75, 2)]),
        Answer(2.5),
    ]
    assert summarise(answers, 1, 3) == Figures(3.5, 250, 500, 1000)
    assert summarise(answers, 5, 6) == Figures(0, None, None, None)


def test_a_text_file_gives_a_prompt_for_each_line_and_no_pass_hits_anothers_cache(tmp_path):
    (file := tmp_path / "prompts.txt").write_text("one\r\n\r\n{two\u2028}\r\n", "utf-8-sig")
    asked = list(islice(FilePrompts.read(file).for_user("seed", 0, 1, 0), 3))
    assert [request["prompt"] for request in asked] == ["one", "{two\u2028}", "one"]
    assert asked[0]["cache_salt"] == asked[1]["cache_salt"] != asked[2]["cache_salt"]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", b"\n \n", "holds no prompt"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b'"fine"\n{', "a.jsonl:2 is not JSON"),
        ("a.json", json.dumps(["fine", {"text": "?"}]).encode(), "Entry 2 of .* must be a string"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PatchError, match=said):
        FilePrompts.read(tmp_path / name)


@pytest.mark.parametrize("text", ["", "0", "9-3", "1-", "many"])
def test_bad_lengths_are_refused(text):
    with pytest.raises(PatchError, match="--prompt-tokens"):
        RandomPrompts.parse(text)
