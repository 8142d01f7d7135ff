"""`status MODEL`: asks the applied patch, in the server's Python, what it would run."""

from collections.abc import Mapping, Sequence

from ..features import REPORT
from ..hosts import vllm
from ..privacy import Secrets
from ..verdicts import Verdict, warnings_in
from . import asking
from .locate import Environment
from .status import State, Status, if_strict

_START = f"""
from {vllm.VLLM.private_package}.gdn_patch.server.vllm import forecast
forecast.main(*sys.argv[1:])
"""
_CAVEAT = (
    "At start-up, the GPU has the last word: a feature goes off if its kernels do not compile, "
    "or if memory is short."
)


def add_features(
    found: Status, environment: Environment, command_line: Sequence[str], environ: Mapping[str, str]
) -> None:
    if found.state is not State.PATCHED:
        return
    if REPORT.name in found.replaced:
        answer = asking.ask(environment.python, _START, command_line, environ)
    else:
        found.notes.append(
            f"The features for a model are known only where the {REPORT.name} is replaced."
        )
        if environment.host is not vllm.VLLM:
            return
        answer = asking.ask_vllm(environment.python, "check", command_line, environ)
    if "error" in answer:
        said = Secrets(command_line, environ).hide(answer["error"])
        found.obstacles.append(f"With this model and these flags: {said}")
    elif answer:
        found.features = {name: Verdict(*fields) for name, fields in answer["features"].items()}
        found.obstacles += if_strict(environ, answer["warnings"] + warnings_in(found.features))
        found.notes.insert(0, _CAVEAT)
    if found.obstacles:
        found.state = State.BLOCKED
