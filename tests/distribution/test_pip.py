import sys
import sysconfig

import pytest

from support.envs import run

pytestmark = [pytest.mark.download, pytest.mark.xdist_group("installs")]


def test_it_installs_and_runs_outside_the_checkout(env, tmp_path, wheel):
    install = ["-m", "pip", "--python", env.python, "install", "--no-compile"]
    run(sys.executable, *install, wheel)
    command = env.folder / "bin/gdn-decode"
    assert "Not patched" in run(command, "status", cwd=tmp_path, expect=1).output
    assert "pip install torch triton" in run(command, "check", cwd=tmp_path, expect=1).output
    run(command, "apply", cwd=tmp_path)
    assert env.serve()["ours"]
    run(command, "revert", cwd=tmp_path)

    (env.site / "torch.pth").write_text(sysconfig.get_path("purelib"))
    located = run(env.python, "-c", "import gdn_decode; print(gdn_decode.__file__)", cwd=tmp_path)
    assert located.stdout.startswith(str(env.site))
