"""Plugin mode: a tiny distribution whose entry point the host calls in each of its processes."""

import textwrap
from collections.abc import Mapping
from pathlib import Path

from ..hosts.table import Host
from . import changes, guard
from .changes import Change, Move, Remove, Write

ENTRY_POINT = "gdn_decode"


def _paths(host: Host, site: Path) -> tuple[Path, Path]:
    """The module that the entry point names, and the metadata folder."""
    name = f"gdn_decode_{host.package}_plugin"
    return site / f"{name}.py", site / f"{name}-{guard.FORMAT}.dist-info"


def _contents(
    host: Host, site: Path, strict: str = guard.STRICT_CHECKS[0]
) -> tuple[bytes, dict[str, bytes]]:
    module, info = _paths(host, site)
    body = guard.code(host, with_namespace=False, strict=strict)
    source = (
        '"""Written by gdn-decode\'s `apply --mode plugin`; `revert` removes it."""\n\n\n'
        f"def register():\n{textwrap.indent(body, '    ')}"
    )
    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: {module.stem}\nVersion: {guard.FORMAT}\n",
        "entry_points.txt": f"[{host.plugins.group}]\n{ENTRY_POINT} = {module.stem}:register\n",
        "INSTALLER": "gdn-decode\n",
    }
    listed = [module.name, *(f"{info.name}/{name}" for name in (*texts, "RECORD"))]
    texts["RECORD"] = "".join(f"{name},,\n" for name in listed)
    return source.encode(), {name: text.encode() for name, text in texts.items()}


def plan(host: Host, site: Path, like: Path) -> list[Change]:
    module, info = _paths(host, site)
    source, files = _contents(host, site)
    planned = changes.remove(changes.temporary(module)) + changes.write(module, source, like)
    if not all(changes.holds(info / name, content) for name, content in files.items()):
        # Half a metadata folder would trip whatever lists the environment: move it in whole.
        draft = changes.temporary(info)
        planned += _unregister(info)
        planned += [Write(draft / name, content, like) for name, content in files.items()]
        planned.append(Move(info, draft))
    return planned


def is_whole(host: Host, site: Path) -> bool:
    """As this release writes it, or an earlier one."""
    module, info = _paths(host, site)
    return any(
        changes.holds(module, source) and all(changes.holds(info / n, files[n]) for n in files)
        for source, files in (_contents(host, site, strict) for strict in guard.STRICT_CHECKS)
    )


def may_load(host: Host, environ: Mapping[str, str]) -> bool:
    plugins = host.plugins
    listed = environ.get(plugins.allowlist)
    if listed is None or (not listed and plugins.empty_allows_all):
        return True
    names = listed.split(",")
    return ENTRY_POINT in (map(str.strip, names) if plugins.strips_names else names)


def _unregister(info: Path) -> list[Change]:
    draft = changes.temporary(info)
    planned = changes.remove(changes.temporary(draft), draft)
    if info.exists():
        planned += [Move(draft, info), Remove(draft)]
    return planned


def plan_removal(host: Host, site: Path) -> list[Change]:
    module, info = _paths(host, site)
    return _unregister(info) + changes.remove_module(module)
