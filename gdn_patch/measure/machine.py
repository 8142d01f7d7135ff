"""What the measurements run on."""

import os
import platform
from importlib.util import find_spec
from typing import Any

from .. import __version__
from ..errors import PatchError
from ..install.locate import release_of


def prepare() -> str:
    """Return the device to use. Call it before the kernels are imported."""
    if missing := [name for name in ("torch", "triton", "numpy") if not find_spec(name)]:
        raise PatchError(
            f"This command needs {', '.join(missing)}. Run it in the server's environment, "
            f"or: pip install {' '.join(missing)}"
        )
    import torch

    if torch.cuda.is_available():
        return "cuda"
    os.environ["TRITON_INTERPRET"] = "1"
    return "cpu"


def require_working_interpreter() -> None:
    """Before 3.7, it turns a loop's bounds into integers in a way that NumPy 2.4 refuses."""
    import numpy
    import triton

    triton_is_old = release_of(triton.__version__) < (3, 7)
    if triton_is_old and release_of(numpy.__version__) >= (2, 4):
        raise PatchError(
            f"Without a GPU the kernels run in Triton's interpreter, and Triton "
            f"{triton.__version__}'s fails with NumPy {numpy.__version__}. Run this on the GPU, "
            "or in an environment with numpy<2.4 or triton>=3.7."
        )


def describe(device: str) -> dict[str, str]:
    import torch
    import triton

    on_gpu = device == "cuda"
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "CPU (Triton's interpreter)",
        "gdn-decode": __version__,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "python": platform.python_version(),
    }


def own_entries() -> list[dict[str, Any]]:
    """This GPU's, from the user's table. With them a report is itself a table that we can ship."""
    import torch

    from gdn_decode import tuning

    gpu = torch.cuda.get_device_name()
    return tuning.as_json({key: entry for key, entry in tuning.users().items() if key.gpu == gpu})
