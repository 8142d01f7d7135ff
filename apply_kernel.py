"""Put gdn-decode's kernels into vLLM or SGLang, and take them out again. See --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("gdn-decode needs Python 3.10 or newer. Run it with the Python that runs vLLM.")
    here = Path(__file__).absolute().parent  # not resolved: in the Hub's cache, files are links
    sys.path[:0] = [str(here), str(here / "torch-ext")]

    from gdn_patch.__main__ import main

    main()
