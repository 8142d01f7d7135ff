"""Whether a feature runs, and why: for the start-up block, the metrics and `status MODEL`."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from . import settings
from .errors import PatchError


class Verdict(NamedTuple):
    state: Literal["on", "off", "undecided"]
    why: str  # details that vary, such as a path or an error's text, come after a colon
    how: str = ""  # to change it
    warns: bool = False  # the user asked for more

    @property
    def is_on(self) -> bool:
        return self.state == "on"

    @property
    def reason(self) -> str:
        """Short and fixed, for a metric's label."""
        return self.why.partition(": ")[0]


UNDECIDED = Verdict("undecided", "only the GPU can decide, and there is none here")
NO_FIGURES = "there are no figures for this GPU"
UNMEASURED = "it has not measured faster on this GPU"


def switched_off(switch: str) -> Verdict:
    return Verdict("off", f"{switch} is 0", "on: unset it")


def refused(why: str) -> Verdict:
    return Verdict("off", f"the version check left it out: {why}")


def lines(verdicts: Mapping[str, Verdict]) -> list[str]:
    names = max(map(len, verdicts), default=0)
    states = max((len(verdict.state) for verdict in verdicts.values()), default=0)
    return [
        f"{name:{names}}  {state:{states}}  {why.rstrip('.')}{f' ({how})' if how else ''}"
        for name, (state, why, how, _) in verdicts.items()
    ]


def warnings_in(verdicts: Mapping[str, Verdict]) -> list[str]:
    return [f"{name} are off: {found.why}" for name, found in verdicts.items() if found.warns]


def refuse_if_strict(environ: Mapping[str, str], warnings: Sequence[str]) -> None:
    if warnings and settings.is_on(environ, settings.STRICT):
        said = ". ".join(warning.rstrip(".") for warning in warnings)
        raise PatchError(f"{said}. Mend that, or unset {settings.STRICT} to go on all the same.")
