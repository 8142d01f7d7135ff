"""Runs worker.py in forks, to import torch only once: python -S fork_server.py SITE_WITH_TORCH

A line of stdin is a job, and a line of stdout its exit code. A worker sees its job's site and then
SITE_WITH_TORCH, whose .pth files stay unread, so our own packages are not importable from there.
"""

import gc
import json
import os
import site
import sys
import traceback


def work(worker, job, borrowed):
    output = os.open(job["output"], os.O_WRONLY)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(job["variables"])
    sys.path[1:1] = filter(None, job["variables"].get("PYTHONPATH", "").split(os.pathsep))
    sys.path.remove(borrowed)
    site.addsitedir(job["site"])
    sys.path.append(borrowed)
    try:
        worker.main(job)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def main(borrowed):
    gc.disable()  # it would slow the imports, and each fork would walk, and so copy, all of torch
    sys.path.append(borrowed)
    import torch._dynamo  # noqa: F401 (or each fork would import it again)
    import worker

    for line in sys.stdin:
        if not os.fork():
            os._exit(work(worker, json.loads(line), borrowed))
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
