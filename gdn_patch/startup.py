"""Patches the host in its own process. File mode, plugin mode and `patch()` all end here."""

import functools
import importlib
import json
import logging
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from . import KERNELS_PACKAGE, __version__, settings
from .errors import PatchError
from .features import Tier
from .hosts import HOSTS, host_named
from .install import file_mode, guard, locate, private
from .install.compatibility import Compatibility, check_compatibility
from .server import function_named, patching
from .server.states import STATES
from .verdicts import refuse_if_strict


class Patch:
    def __init__(self, compatibility: Compatibility, how: str):
        compatibility.require_any()
        self.host, self.compatibility = compatibility.installed.host, compatibility
        self.roles = self.host.attached_modules(compatibility.row)
        tuning = importlib.import_module(f"{KERNELS_PACKAGE}.tuning")  # fails before any change
        if settings.is_on(os.environ, settings.STRICT):
            _, unusable = tuning.load()
            warnings = [*compatibility.warnings, *settings.ignored(os.environ), unusable]
            refuse_if_strict(os.environ, list(filter(None, warnings)))
        if compatibility.to_inherit:
            os.environ[settings.FINGERPRINTS] = json.dumps(compatibility.to_inherit)
        STATES.host, STATES.row, accepted = self.host, compatibility.row, compatibility.accepted
        STATES.installed = str(compatibility.installed)
        STATES.heading = f"gdn-decode {__version__} in {compatibility.installed} ({how})"
        STATES.unreviewed = {
            name: tier for name, tier in compatibility.unreviewed.items() if name in accepted
        }
        # Those wait for an engine whose flags were qualified.
        waiting = {name for name, tier in STATES.unreviewed.items() if tier is Tier.REVIEWED}
        if settings.is_off(os.environ, settings.QUALIFYING):
            waiting = {f.name for f in self.host.features if f.tier is Tier.REVIEWED}
        STATES.running, STATES.refused = set(accepted) - waiting, dict(compatibility.refused)
        STATES.qualified = [(each.engine, each.passed) for each in compatibility.qualifications]
        STATES.known_fields = compatibility.known_fields
        STATES.shortfall = compatibility.shortfall
        STATES.locked_out = compatibility.refused.keys() - compatibility.switched_off
        self.has_logged = False
        self.attached: set[ModuleType] = set()

    def attach(self, module: ModuleType) -> None:
        if module in self.attached:  # it was reloaded, or the host loaded its plugins again
            return
        self.attached.add(module)
        role = self.roles[module.__name__]
        features = (f for f in self.host.features if f.name in self.compatibility.accepted)
        for entry in dict.fromkeys(f.install[role] for f in features if role in f.install):
            function_named(entry)(module)
        # A module may load before the workers are forked, or the log is set up.
        *early, last = self.host.essential_roles
        if role == last or (role in early and STATES.log.isEnabledFor(logging.INFO)):
            self._log_once()

    def _log_once(self) -> None:
        if self.has_logged:
            return
        self.has_logged, found = True, self.compatibility
        line = f"{STATES.heading} replaced: {', '.join(found.accepted)}"
        if STATES.unreviewed:
            line += f"; on unreviewed code: {', '.join(STATES.unreviewed)}"
        line += "".join(f"; not {name}: {why}" for name, why in found.refused.items())
        level = logging.WARNING if found.warnings else logging.INFO
        STATES.log.log(level, "%s", f"{found.shortfall} {line}" if found.shortfall else line)
        for warning in settings.ignored(os.environ):
            STATES.log.warning("gdn-decode ignores a variable. %s", warning)

    def attach_now_or_on_import(self) -> None:
        # Importing the modules ourselves could initialise CUDA in a process that has yet to fork.
        loaded = [sys.modules[name] for name in self.roles if name in sys.modules]
        patching.AfterImport(self.roles, self._attach_or_warn).install()
        for module in loaded:
            self.attach(module)

    def _attach_or_warn(self, module: ModuleType) -> None:
        try:
            self.attach(module)
        except Exception as error:  # an import of the host must never fail because of us
            STATES.log.warning("gdn-decode left %s stock: %r", module.__name__, error)
            refuse_if_strict(os.environ, [f"gdn-decode cannot patch {module.__name__}"])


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
    compatibility.require_any()
    unpatch()
    Patch(compatibility, "this process").attach_now_or_on_import()
    return list(compatibility.accepted)


def unpatch() -> None:
    patching.restore_all()
    STATES.clear()
    if checks := sys.modules.get(f"{__package__}.server.checks"):
        checks.CHECKS.clear()
    for host in HOSTS.values():
        if __name__.startswith(host.private_package) or not find_spec(host.private_package):
            continue
        # `apply` has left another copy of this code. Modules that load later must not start it.
        vars(importlib.import_module(host.private_package))["start"] = lambda *_: None
        if applied := sys.modules.get(f"{host.private_package}.gdn_patch"):
            applied.unpatch()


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
    return Patch(compatibility, f"{record.mode} mode")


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
        applied.attach(sys.modules[namespace["__name__"]])
