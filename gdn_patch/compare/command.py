"""`compare`, past its flags."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import PatchError
from ..install import figures, lending
from ..install.locate import Environment
from . import rounds, setups
from .load import GREEDY, Load
from .sample import Sample
from .server import SECONDS_TO_START, Server, servers_for
from .setups import Reading, Setup
from .traffic import OUR_FIELDS, Agents, FilePrompts, RandomPrompts, Traffic

MOST_USERS = 1000  # each is a socket, of which a process may usually have 1,024


@dataclass(frozen=True)
class LoadOptions:
    """As on the command line. None is an option's default, which may depend on the others."""

    users: str | None = None
    prompts: str | None = None
    prompt_tokens: str | None = None
    output_tokens: int | None = None
    seconds: float = 10
    sampling: str = "greedy"
    agents: bool = False
    shared_tokens: int | None = None
    context_tokens: int | None = None

    def _counts(self) -> list[int]:
        users = ("8" if self.agents else "1,32,128") if self.users is None else self.users
        counts = [int(word) if word.strip().isdecimal() else 0 for word in users.split(",")]
        if not all(0 < count <= MOST_USERS for count in counts):
            raise PatchError(f"--users {users}: expected numbers from 1 to {MOST_USERS}, as 1,32.")
        return counts

    def _sampling(self) -> Mapping[str, Any]:
        try:
            fields = {"greedy": GREEDY, "model": {}}.get(self.sampling.strip().lower())
            fields = json.loads(self.sampling) if fields is None else fields
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            example = '\'{"temperature": 0.7, "top_k": 20}\''
            raise PatchError(f"--sampling: expected model, greedy, or JSON such as {example}.")
        return fields

    def _traffic(self) -> list[Traffic]:
        if not self.agents and (self.shared_tokens or self.context_tokens):
            raise PatchError("--shared-tokens and --context-tokens are for --agents. Add that.")
        if self.prompts and (self.prompt_tokens or self.agents):
            other = "--agents" if self.agents else "--prompt-tokens"
            raise PatchError(f"{other} makes random prompts. Leave it out, or --prompts.")
        if self.prompts:
            overruled = frozenset(["max_tokens"] if self.output_tokens else [])
            return [FilePrompts(Sample.read(Path(self.prompts)), overruled)]
        lengths = map(RandomPrompts.parse, (self.prompt_tokens or "256-1024").split(","))
        shared, context = self.shared_tokens or 8192, self.context_tokens
        return [Agents(turns, shared, context) if self.agents else turns for turns in lengths]

    def loads(self) -> list[Load]:
        counts, sampling = self._counts(), self._sampling()
        tokens = self.output_tokens or (128 if self.agents else 512)
        kinds = self._traffic()
        return [Load(kind, n, tokens, self.seconds, sampling) for kind in kinds for n in counts]


def fitted(loads: Sequence[Load], servers: Sequence[Server]) -> list[Load]:
    """Refuses now what a server would refuse later."""
    model: Reading = min((server.reading for server in servers), key=lambda found: found.context)
    allowed = {*model.completion_fields} & {*model.chat_fields} - OUR_FIELDS - {"max_tokens"}
    if wrong := sorted({name for load in loads for name in load.sampling} - allowed):
        raise PatchError(
            f"--sampling: {', '.join(wrong)} is no sampling field of this vLLM. Check the "
            "spelling. For the length of an answer, use --output-tokens."
        )
    return [load._replace(prompts=load.prompts.fitted(model, load.output_tokens)) for load in loads]


def require_ours(server: Server) -> None:
    said = server.our_lines()
    is_patched = any(" replaced: " in line or line.endswith(" runs with:") for line in said)
    if is_patched != (server.name == "patched"):
        raise server.failure(
            f"did not start as {'patched' if server.name == 'patched' else 'stock'}, so there is "
            f"nothing to compare. {' '.join(said) or 'It logged no line of ours.'} See `status`"
        )


def compare(
    environment: Environment,
    model: str,
    flags: Sequence[str],
    loads: Sequence[Load],
    *,
    stock_flags: Mapping[str, str],
    groups: Sequence[Sequence[str]],
    repeats: int,
    timeout: float = SECONDS_TO_START,
    tell: Callable[[str], object],
    warn: Callable[[str], object],
) -> rounds.Report:
    """`stock_flags` has those of each stock server, by its name. A group's servers take turns."""
    installed = environment.require_host()
    with lending.with_us(environment, os.environ) as ours:
        stock = lending.switched(os.environ, patched=False)
        wanted = [Setup(name, flags, stock).changed(more) for name, more in stock_flags.items()]
        wanted.append(Setup("patched", flags, ours))
        *baselines, patched = servers = servers_for(environment.python, model, wanted)
        drops_replay = setups.stock_refuses_replay(patched.reading, installed)
        for server in servers:
            server.timeout = timeout
            server.command += ["--no-use-replayssm"] * (drops_replay and server is not patched)
        loads = fitted(loads, servers)
        file = loads[0].prompts if isinstance(loads[0].prompts, FilePrompts) else None
        for note in (notes := file.notes(patched.reading) if file else []):
            warn(note)
        named = {server.name: server for server in servers}
        in_groups = [[named[name] for name in group] for group in groups]
        report = rounds.run(in_groups, loads, repeats, tell, require_ours)
    return report | {
        "notes": [*notes, *(file.refusals() if file else []), *report["notes"]],
        "host": str(installed),
        "gpus": figures.gpus(),
        "model": patched.secrets.hide(model),
        "flags": patched.secrets.shown(flags),
        "stock_flags": {
            server.name: server.secrets.shown(setups.words_of(stock_flags[server.name]))
            for server in baselines
        },
        "not_for_stock": ["--use-replayssm"] * drops_replay,
        "together": any(len(group) > 1 for group in groups),
    }
