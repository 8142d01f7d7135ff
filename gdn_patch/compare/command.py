"""`compare`, past its flags."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import PatchError
from ..install import figures
from ..install.locate import Environment
from . import rounds, setups
from .load import Load
from .prompts import FilePrompts, Prompts, RandomPrompts
from .server import Server, api_keys

MOST_USERS = 1000  # each is a socket, of which a process may usually have 1,024
DEFAULT_PROMPTS = "256-1024"


def loads(
    users: str, file: Path | None, prompt_tokens: str | None, output_tokens: int, seconds: float
) -> list[Load]:
    counts = [int(word) if word.strip().isdecimal() else 0 for word in users.split(",")]
    if not all(0 < count <= MOST_USERS for count in counts):
        raise PatchError(f"--users {users}: expected numbers from 1 to {MOST_USERS}, as 1,32,128.")
    if file and prompt_tokens:
        raise PatchError("--prompt-tokens is for random prompts. Leave it out, or --prompts.")
    lengths = (prompt_tokens or DEFAULT_PROMPTS).split(",")
    kinds: list[Prompts] = (
        [FilePrompts.read(file)] if file else [*map(RandomPrompts.parse, lengths)]
    )
    return [Load(kind, count, output_tokens, seconds) for kind in kinds for count in counts]


def require_ours(server: Server) -> None:
    said = server.our_lines()
    if any(" replaced: " in line for line in said) != (server.name == "patched"):
        raise PatchError(
            f"The {server.name} server did not start as {server.name}, so there is nothing to "
            f"compare. {' '.join(said) or 'Its log has no line of gdn-decode.'} See `status`."
        )


def compare(
    environment: Environment,
    model: str,
    flags: Sequence[str],
    todo: Sequence[Load],
    *,
    repeats: int,
    together: bool,
    tell: Callable[[str], object],
) -> rounds.Report:
    with setups.with_us(environment, os.environ) as ours:
        environs = {"stock": setups.switched(os.environ, patched=False), "patched": ours}
        given = {
            "stock": setups.flags_for_stock(flags, environment.require_host()),
            "patched": flags,
        }
        both = [
            Server(name, environment.python, model, given[name], environs[name]) for name in given
        ]
        groups = [both] if together else [[server] for server in both]
        report = rounds.run(groups, todo, repeats, tell, require_ours)
    secret = api_keys(flags)
    return report | {
        "host": str(environment.require_host()),
        "gpus": figures.gpus(),
        "model": model,
        "flags": [
            "***" if flag.rpartition("=")[2] in secret or flag in secret else flag for flag in flags
        ],
        "not_for_stock": [flag for flag in flags if flag not in given["stock"]],
        "together": together,
    }
