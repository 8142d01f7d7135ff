"""For `status`: what another build of gdn-decode, which was applied, will put into the host."""

import json
import subprocess
from dataclasses import replace

from ..errors import PatchError
from ..features import Tier
from .compatibility import Compatibility
from .locate import Environment
from .record import Record

# A build's version check needs no torch, so this is quick.
_ASK = """
import json, sys
_, folder, host, options = sys.argv
sys.path[:] = [folder, *filter(None, sys.path)]
from gdn_patch.hosts import host_named
from gdn_patch.install import locate
try:
    from gdn_patch.install.compatibility import check_compatibility as check
except ImportError:  # the first builds of 0.1.0
    from gdn_patch.install.verdict import judge as check
installed = locate.this_process(host_named(host)).require_host()
found = check(installed, **json.loads(options))
print(json.dumps([found.accepted, found.refused, getattr(found, "to_check", [])]))
"""


def check(
    environment: Environment, ours: Compatibility, applied: Record, half_reads: bool
) -> Compatibility:
    """It knows other releases and has other features, so its own version check must answer."""
    installed = ours.installed
    folder = installed.site / installed.host.private_package
    options = json.dumps({"forced_code": applied.forced_code, "half_reads": half_reads})
    command = [environment.python, "-B", "-c", _ASK, str(folder), installed.host.package, options]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise PatchError(f"The build that was applied does not run: {cause}")
    accepted, refused, to_check = json.loads(done.stdout.splitlines()[-1])
    unreviewed = dict.fromkeys(to_check, Tier.CHECKED)
    return replace(ours, accepted=accepted, refused=refused, unreviewed=unreviewed, this_build=ours)
