"""The few lines through which a host calls our private package, in either mode.

They live outside that package, so that the host starts as stock when the package does not load.
"""

from collections.abc import Mapping

from ..hosts.table import Host

FORMAT = 1
DISABLE = "GDN_DECODE_DISABLE"
HALF_READS = "GDN_DECODE_HALF_READS"

_TEMPLATE = """\
try:
    __import__("{package}").start({arguments})
except Exception as _gdn_error:
    _gdn_log = __import__("logging").getLogger("{logger}")
    if not hasattr(_gdn_log, "gdn_warned"):
        _gdn_log.gdn_warned = True
        _gdn_log.warning(
            "gdn-decode is not active, so {title} runs as stock. "
            "Run gdn-decode's `apply` again, or its `revert`. Cause: %s", _gdn_error
        )
"""


def logger_name(host: Host) -> str:
    return f"{host.package}.gdn_decode"  # under the host's logger, to share its handlers


def is_on(environ: Mapping[str, str], variable: str) -> bool:
    return environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def disabled(environ: Mapping[str, str]) -> bool:
    return is_on(environ, DISABLE)


def half_reads(environ: Mapping[str, str], applied: bool) -> bool:
    """Half reads change rounding, so only a clear yes turns them on."""
    value = environ.get(HALF_READS, "").strip().lower()
    return value in ("1", "true", "yes", "on") if value else applied


def code(host: Host, *, with_namespace: bool) -> str:
    arguments = f"{FORMAT}, globals()" if with_namespace else f"{FORMAT}"
    return _TEMPLATE.format(
        package=host.private_package,
        arguments=arguments,
        logger=logger_name(host),
        title=host.title,
    )
