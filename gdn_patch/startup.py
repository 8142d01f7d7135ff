"""Patches the host in its own process. File mode, plugin mode and `patch()` all end here."""

import functools
import importlib
import logging
import os
import sys
from pathlib import Path
from typing import Any

from . import KERNELS_PACKAGE, __version__, settings
from .board import BOARD, refuse_if_strict
from .errors import PatchError
from .hosts import host_named
from .install import file_mode, guard, locate, private
from .install.compatibility import Compatibility, check_compatibility
from .server import rebind
from .server.seam import Loaded, Seam


class Patch:
    def __init__(self, installed: locate.Installed, compatibility: Compatibility, how: str):
        self.host, self.compatibility = installed.host, compatibility
        compatibility.require_any()
        adapter = importlib.import_module(f".server.{self.host.package}", __package__)
        self.seams: list[Seam] = [
            seam for seam in adapter.SEAMS if seam.replacement.name in compatibility.accepted
        ]
        self.roles = self.host.attached_modules(compatibility.row)
        self.log = logging.getLogger(self.host.logger_name)
        BOARD.heading = f"gdn-decode {__version__} in {installed} ({how})"
        BOARD.refused = compatibility.refused
        if settings.is_on(os.environ, settings.STRICT):
            _, unusable = importlib.import_module(f"{KERNELS_PACKAGE}.tuning").load()
            refuse_if_strict(os.environ, [*compatibility.warnings, *filter(None, [unusable])])
        self.line: str | None = (
            f"{BOARD.heading} replaced: "
            + ", ".join(compatibility.accepted)
            + "".join(f"; not {name}: {why}" for name, why in compatibility.refused.items())
        )

    def attach(self, namespace: dict[str, Any]) -> None:
        role = self.roles[namespace["__name__"]]
        loaded = Loaded(self.host, self.compatibility.row, self.compatibility.accepted, namespace)
        for seam in self.seams:
            if seam.role == role:
                seam.attach(loaded)
        # A module may load before the workers are forked, or the log is set up.
        *early, last = self.host.patched_roles
        if self.line and (role == last or (role in early and self.log.isEnabledFor(logging.INFO))):
            wanted_more = self.compatibility.warnings
            self.log.log(logging.WARNING if wanted_more else logging.INFO, "%s", self.line)
            self.line = None

    def attach_now_or_on_import(self) -> None:
        # Importing the modules ourselves could initialise CUDA in a process that has yet to fork.
        rebind.AfterImport(self.roles, self._attach_or_warn).install()
        for name in self.roles:
            if name in sys.modules:
                self.attach(vars(sys.modules[name]))

    def _attach_or_warn(self, namespace: dict[str, Any]) -> None:
        try:
            self.attach(namespace)
        except Exception as error:  # an import of the host must never fail because of us
            self.log.warning("gdn-decode left %s stock: %r", namespace["__name__"], error)
            refuse_if_strict(os.environ, [f"gdn-decode cannot patch {namespace['__name__']}"])


def _disabled(host_name: str) -> bool:
    if disabled := settings.disabled(os.environ):
        log = logging.getLogger(host_named(host_name).logger_name)
        log.info("gdn-decode replaced nothing, because %s is set", settings.DISABLE)
    return disabled


def patch(host_name: str, force: bool, half_reads: bool) -> list[str]:
    installed = locate.this_process(host_named(host_name)).require_host()
    if _disabled(host_name):
        return []
    compatibility = check_compatibility(
        installed, force=force, half_reads=settings.half_reads(os.environ, half_reads)
    ).switched(os.environ)
    Patch(installed, compatibility, "this process").attach_now_or_on_import()
    return list(compatibility.accepted)


@functools.cache
def _applied_patch(host_name: str, folder: Path) -> Patch | None:
    if _disabled(host_name):
        return None
    record = private.verify(folder)
    installed = locate.this_process(host_named(host_name)).require_host()
    file_mode.require_blocks(installed, record)  # one block may guard what another turns on
    half_reads = settings.half_reads(os.environ, record.half_reads)
    compatibility = check_compatibility(
        installed, forced_code=record.forced_code, half_reads=half_reads
    ).switched(os.environ)
    return Patch(installed, compatibility, f"{record.mode} mode")


def start(host_name: str, folder: Path, caller_format: int, namespace: Any = None) -> None:
    """What `apply`'s guard calls: with its module's namespace, or without from the plugin.

    The guard turns any exception into one warning, or with GDN_DECODE_STRICT into a refusal.
    """
    if caller_format != guard.FORMAT:
        raise PatchError(f"{folder} and the code that calls it come from different versions")
    if (applied := _applied_patch(host_name, folder)) is None:
        return
    if namespace is None:
        applied.attach_now_or_on_import()
    else:
        applied.attach(namespace)
