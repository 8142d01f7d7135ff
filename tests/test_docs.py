import re

import pytest

from gdn_decode import tuning
from gdn_patch import settings
from support.envs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_examples_run_and_write_only_their_own_slots():
    names = {}
    for page in ("kernels.md", "replay.md", "speculation.md"):
        (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
        exec(code, names)
        written = names["state"].flatten(1).any(dim=1).nonzero().flatten().tolist()
        assert written == sorted(names["indices"].tolist())
        assert names["state"].isfinite().all() and names["out"].isfinite().all()
        names["state"].zero_()


@pytest.mark.parametrize("page", ["attention.md", "experts.md"])
def test_the_examples_of_the_other_layers_run(page):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    exec(code, names := {})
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


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*\n", PAGES[0].read_text(), re.M)
    assert f" {command}" in (ROOT / ".ci/run").read_text()
