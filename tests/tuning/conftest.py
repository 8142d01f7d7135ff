import pytest

from gdn_decode import tuning
from gdn_patch.tune.store import reload


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Of this test's own table, which does not exist yet."""
    monkeypatch.setenv(tuning.VARIABLE, str(path := tmp_path / "new folder" / "tuning.json"))
    path.parent.mkdir()
    reload()
    yield path
    reload()
