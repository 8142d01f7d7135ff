"""The fingerprints of one copy of a host."""

import hashlib
import sys
from collections.abc import Callable, Collection, Iterable, Mapping

from ..hosts.table import HostCode, Row
from . import blocks, fingerprint
from .locate import Installed, release_of


class Sources:
    """The host's code as one row of its table locates it, less our own blocks.

    A file that equals one of the `known` releases' has its fingerprints, which spares parsing it.
    So has one that an earlier check parsed: `inherited` holds the results of those, by their `key`.
    """

    def __init__(
        self,
        installed: Installed,
        row: Row,
        *,
        half_reads: bool,
        known: Collection[Mapping[str, str]] = (),
        inherited: Mapping[str, Mapping[str, str]] | None = None,
        parse: Callable[[bytes], fingerprint.Module] = fingerprint.Module,
    ):
        self.installed, self.row, self.half_reads = installed, row, half_reads
        self.paths = {role: installed.source(module) for role, module in row.modules.items()}
        self.features = installed.host.features_in(row, half_reads=half_reads)
        self.tested = {  # the releases of this row, newest first
            version: fingerprints
            for version, fingerprints in reversed(installed.host.tested_releases().items())
            if installed.host.row_for(release_of(version)) == row
        }
        self.fingerprints: dict[str, str] = {}
        self.faults: dict[HostCode, str] = {}  # what --force cannot override
        relied_on = dict.fromkeys(code for f in self.features for code in row.codes_of(f))
        self.key = hashlib.sha256(repr(relied_on).encode()).hexdigest()[:16]
        known = [*known, (inherited or {}).get(self.key, {})]
        for role, path in self.paths.items():
            if not (codes := [code for code in relied_on if code.role == role]):
                continue
            try:
                absent = all(code.may_be_absent for code in codes) and not path.exists()
                source = b"" if absent else blocks.without(path.read_bytes(), path, installed.host)
                file, digest = f"{role}: file", hashlib.sha256(source).hexdigest()
                self.fingerprints[file], names = digest, {str(code) for code in codes}
                if same := [r for r in known if r.get(file) == digest and names <= r.keys()]:
                    self.fingerprints |= {name: same[0][name] for name in names}
                    continue
                module = parse(source)
                for code in codes:
                    self._read(code, module)
            except FileNotFoundError:
                self.faults |= dict.fromkeys(codes, f"{path} is missing")
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
                self.faults |= dict.fromkeys(codes, f"{python} cannot parse {path} ({error})")

    def _read(self, code: HostCode, module: fingerprint.Module) -> None:
        file = self.paths[code.role].name
        if not (functions := module.find(code)) and not code.may_be_absent:
            verb = "calls" if code.kind == "callers" else "defines"
            self.faults[code] = f"{file} no longer {verb} {code.name}"
        elif functions and (fault := fingerprint.misfit(code, functions[-1])):
            self.faults[code] = fault
        else:
            self.fingerprints[str(code)] = module.fingerprint(code)

    def known_fields(self) -> frozenset[str]:
        """Of all the dataclasses that we read, as the tested releases have them."""
        classes = [c for codes in self.row.structure.values() for c in codes if c.kind == "fields"]
        prints = (tested[str(code)] for tested in self.tested.values() for code in classes)
        return frozenset(" ".join(prints).split())

    def first_fault(self, codes: Iterable[HostCode]) -> str | None:
        return next((self.faults[code] for code in codes if code in self.faults), None)

    def differences(self, codes: Iterable[HostCode], version: str) -> list[HostCode]:
        return [c for c in codes if self.fingerprints[str(c)] != self.tested[version].get(str(c))]

    def described(self, codes: Iterable[HostCode]) -> str:
        return " and ".join(f"the {c.kind} of {c.name} in {self.paths[c.role].name}" for c in codes)
