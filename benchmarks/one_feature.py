"""What one feature gains: two patched servers under `compare`'s load, one with its variable at 0.

    pip install -e . && python benchmarks/one_feature.py VARIABLE MODEL -- FLAGS > out.json

They are up together and take turns, so FLAGS must let both fit.
"""

import argparse
import json
import os
import sys

from gdn_patch import display, settings
from gdn_patch.compare import command, rounds, setups
from gdn_patch.compare.server import servers_for
from gdn_patch.compare.setups import Setup
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import lending, locate


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("variable", choices=settings.SWITCHES)
    parser.add_argument("model")
    parser.add_argument("--users", default="1,32,128")
    parser.add_argument("--prompt-tokens")
    parser.add_argument("--output-tokens", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    own, flags = setups.split_off_flags(sys.argv[1:])
    given = parser.parse_args(own)

    names = "users", "prompt_tokens", "output_tokens", "seconds"
    loads = command.LoadOptions(**{name: getattr(given, name) for name in names}).loads()
    with (
        lending.with_us(locate.this_process(VLLM), os.environ) as environ,
        display.steps(rounds.count_steps(loads, given.repeats)) as tell,
    ):
        both = [Setup("off", flags, environ | {given.variable: "0"}), Setup("on", flags, environ)]
        servers = servers_for(sys.executable, given.model, both)
        report = rounds.run([servers], command.fitted(loads, servers), given.repeats, tell)
    print(json.dumps(report | {"flags": servers[0].secrets.shown(flags)}))


if __name__ == "__main__":
    main()
