"""The few lines through which a host calls our private package, in either mode.

They live outside that package, so that the host starts as stock when the package does not load.
"""

from .. import settings
from ..hosts.table import Host

FORMAT = 1

_TEMPLATE = """\
try:
    __import__("{package}").start({arguments})
except Exception as _gdn_error:
{strict}    _gdn_log = __import__("logging").getLogger("{logger}")
    if not hasattr(_gdn_log, "gdn_warned"):
        _gdn_log.gdn_warned = True
        _gdn_log.warning(
            "gdn-decode is not active, so {title} runs as stock. "
            "Run gdn-decode's `apply` again, or its `revert`. Cause: %s", _gdn_error
        )
"""
_STRICT = """\
    _gdn_strict = __import__("os").environ.get("{name}", "")
    if _gdn_strict.strip().lower() {test}:
        raise RuntimeError(f"{name} refuses this start: {{_gdn_error}}") from _gdn_error
"""
# Ours, then those that installs of 0.1.0 hold
STRICT_CHECKS = (
    _STRICT.format(name=settings.STRICT, test=f"in {settings.YES}"),
    _STRICT.format(name=settings.STRICT, test=f"not in {('', *settings.NO)}"),
    "",
)


def code(host: Host, *, with_namespace: bool, strict: str = STRICT_CHECKS[0]) -> str:
    arguments = f"{FORMAT}, globals()" if with_namespace else f"{FORMAT}"
    return _TEMPLATE.format(
        package=host.private_package,
        arguments=arguments,
        logger=host.logger_name,
        title=host.title,
        strict=strict,
    )
