"""The GPU time of a decode step in a real engine, with one feature's variable at 0 and as it is.

    pip install -e . && python benchmarks/step_time.py VARIABLE MODEL --batches 1 4 16 > out.json

The step includes the head and the sampling. It needs a current vLLM.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from gdn_patch import process, settings
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import lending, locate

HERE = Path(__file__).absolute().parent


def profiles(job: dict[str, Any], environ: dict[str, str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        command = [sys.executable, str(HERE / "engine_run.py"), json.dumps(job), str(result)]
        environ = lending.switched(environ, patched=True, first_on_path=HERE)
        with process.running(command, environ, sys.stderr) as engine:
            engine.wait()
        if not result.exists():
            sys.exit("The engine failed; its log is above.")
        return json.loads(result.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("variable", choices=settings.SWITCHES)
    parser.add_argument("model")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--llm", type=json.loads, default={}, help="more LLM() arguments, as JSON")
    job = vars(parser.parse_args()) | {"steps": 0}
    with lending.with_us(locate.this_process(VLLM), os.environ) as environ:
        environs = {"off": environ | {str(job["variable"]): "0"}, "on": environ}
        print(json.dumps({name: profiles(job, environs[name]) for name in environs}))


if __name__ == "__main__":
    main()
