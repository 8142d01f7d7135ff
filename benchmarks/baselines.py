"""Two harder baselines for `compare`, both stock vLLM 0.35, up together and under its load.

    pip install -e . && python benchmarks/baselines.py MODEL --users 32,128 -- FLAGS > out.json

"graphs" has gdn-decode's graph sizes and nothing else of it. "bound" takes vLLM's FlashInfer path
with that kernel replaced by nothing: it answers nonsense, and real stock cannot be as fast.
FLAGS must let two servers fit, and name no prefill backend.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from gdn_patch import display
from gdn_patch.compare import command, rounds, setups
from gdn_patch.compare.server import Server
from gdn_patch.server.vllm.graphs import SIZES

# vLLM's own up to 512 tokens, for 256 sequences or more
STOCK_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))

# Python runs a sitecustomize.py in each of the server's processes.
NO_KERNEL = """
import sys, types
def chunk_gated_delta_rule(*, v, initial_state, output_final_state, output=None, **_):
    output = v if output is None else output
    return (output, initial_state) if output_final_state else output
module = sys.modules["flashinfer.gdn_prefill"] = types.ModuleType("flashinfer.gdn_prefill")
module.chunk_gated_delta_rule = chunk_gated_delta_rule
"""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--users", default="32,128")
    parser.add_argument("--only", choices=("graphs", "bound"))
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    own, flags = setups.split_off_flags(sys.argv[1:])
    arguments = parser.parse_args(own)

    sizes = [*STOCK_SIZES, *(size for size in SIZES if size > STOCK_SIZES[-1])]
    graphs = ["--compilation-config", json.dumps({"prefill_cudagraph_capture_token_sizes": sizes})]
    loads = command.loads(arguments.users, None, None, 512, arguments.seconds)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(NO_KERNEL)
        servers = [
            Server(
                *(name, sys.executable, arguments.model, [*flags, "--gdn-prefill-backend", *more]),
                setups.switched(os.environ, patched=False, first_on_path=first),
            )
            for name, more, first in (
                ("graphs", ["triton", *graphs], None),
                ("bound", ["flashinfer"], Path(folder)),
            )
            if arguments.only in (None, name)
        ]
        with display.steps(rounds.count_steps(loads, arguments.repeats, len(servers))) as tell:
            print(json.dumps(rounds.run([servers], loads, arguments.repeats, tell)))


if __name__ == "__main__":
    main()
