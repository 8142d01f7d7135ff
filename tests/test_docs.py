import json
import re

import pytest

from benchmarks import headline
from gdn_decode import tuning
from gdn_patch import settings
from gdn_patch.features import FEATURES
from support.envs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_examples_run_and_write_only_their_own_slots():
    names = {}
    for page in ("kernels.md", "replay.md", "speculation.md"):
        (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
        exec(code, names)
        written = names["state"].flatten(1).any(dim=1).nonzero().flatten().tolist()
        assert written == sorted(names["indices"].tolist())
        assert names["state"].isfinite().all() and names["out"].isfinite().all()
        names["state"].zero_()


@pytest.mark.parametrize("page", ["attention.md", "experts.md", "head.md", "projections.md"])
def test_the_examples_of_the_other_layers_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    exec("".join(examples), names := {})
    assert names["out"].isfinite().all() and names["out"].any(dim=-1).all()


def test_every_variable_is_in_the_table_and_the_table_in_the_docs():
    sources = [*ROOT.glob("gdn_patch/**/*.py"), *ROOT.glob("torch-ext/**/*.py")]
    used = {name for path in sources for name in re.findall(r"\bGDN_DECODE_\w+", path.read_text())}
    assert used == {setting.partition("=")[0] for setting in settings.EFFECTS}
    page = (ROOT / "docs/patcher.md").read_text()
    assert all(f"`{setting}` {effect}." in page for setting, effect in settings.EFFECTS.items())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [heading.replace(" ", "-") for heading in headings]


def test_the_example_of_a_tuning_table_opens():
    (text,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/tuning.md").read_text(), re.S)
    assert len(tuning.decode(text.encode())) == 1


def test_the_readmes_table_is_the_measured_one():
    report = json.loads((ROOT / "benchmarks/results/headline.json").read_text())
    assert headline.table(report) in PAGES[0].read_text()


@pytest.mark.parametrize("result", ["agents", "long_prompts", "free_turns"])
def test_the_servers_other_tables_are_the_measured_ones(result):
    page = (ROOT / "docs/performance.md").read_text()
    table = re.search(rf"results/{result}\.json\).*?\n(\|.*?)\n\n", page, re.S)[1]
    cells = [{*re.findall(r"[\d,.]+", row)} for row in table.splitlines()]
    for load in json.loads((ROOT / f"benchmarks/results/{result}.json").read_text())["loads"]:
        for server in load.keys() & {*headline.SERVERS, "our prefill", "without"}:
            figures = (load[server][x] for x in ("tokens_per_s", "first_token_ms", "gap_p99_ms"))
            assert any(map({f"{figure['median']:,.0f}" for figure in figures}.issubset, cells))


def test_each_result_has_a_commit_and_a_place_in_the_docs():
    page = (ROOT / "docs/performance.md").read_text()
    for result in (ROOT / "benchmarks/results").iterdir():
        assert f"results/{result.name})" in page
        assert re.search(r'"commit": "[0-9a-f]{7}"|^commit,', result.read_text())


def test_the_table_of_support_has_each_feature_once():
    page = (ROOT / "docs/patcher.md").read_text()
    rows = re.findall(r"^\| (.+?) \| 0\.\d+ \|", page, re.M)
    assert sorted(rows) == sorted(feature.name for feature in FEATURES)


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*\n", PAGES[0].read_text(), re.M)
    assert f" {command}" in (ROOT / ".ci/run").read_text()
