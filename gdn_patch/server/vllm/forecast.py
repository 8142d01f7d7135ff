"""`status MODEL`, in the server's Python: forecast.main(RESULT_FILE, MODEL, FLAGS...)

vLLM parses the flags and builds its config as for a start. No weights are loaded, and the GPU is
only asked for its name.
"""

import importlib
import os
from collections.abc import Sequence
from typing import Any

from ... import settings, vllm_config
from ...errors import PatchError
from ...features import ATTENTION, EXPERTS
from ...hosts.vllm import v0_35
from ...own_kernels import Gpu
from ...verdicts import Verdict
from ..states import STATES
from . import calibration, facts, host, report


def _gpu() -> Gpu | None:
    if not (platform := host.platform()).is_cuda_alike():
        return None
    arch = platform.get_device_capability().to_int() if platform.is_cuda() else ""
    return Gpu("cuda" if arch else "hip", arch, 32, platform.get_device_name())


def verdicts_for(config: Any, gpu: Gpu | None) -> dict[str, Verdict]:
    if hasattr(config.model_config.hf_text_config, "linear_num_value_heads"):
        engine = facts.of_engine(config)
        if engine.wish == "yes" and engine.refusal:
            raise ValueError(engine.refusal)
        waiting = calibration.recall(engine, gpu)
        found = report.verdicts_for(engine, gpu)
        return found | {n: calibration.until_calibrated(found[n]) for n in waiting & found.keys()}
    asked = [f for f in (ATTENTION, EXPERTS) if settings.is_on(os.environ, f.switch or "")]
    if not (found := report.decided(asked, facts.Start(config=config, is_running=False), gpu)):
        raise PatchError("This model has no Gated DeltaNet layers, so gdn-decode does nothing")
    return found


def forecast(command_line: Sequence[str]) -> dict[str, Any]:
    importlib.import_module(v0_35.ROW.modules["arguments"])  # this starts our patch
    config = vllm_config.engine_config(vllm_config.parsed(command_line))
    return {"features": verdicts_for(config, _gpu()), "warnings": STATES.warnings}


def main(result: str, *command_line: str) -> None:
    vllm_config.answer(result, forecast, *command_line)
