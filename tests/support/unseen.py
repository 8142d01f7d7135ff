"""Makes the installed vLLM one that we have not reviewed. Its files stay as they are."""

import ast
import importlib
import tempfile
from pathlib import Path

import vllm

from gdn_patch.hosts import HOSTS
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install.locate import Installed
from gdn_patch.server import patching
from scripts.next_release import before
from support.stubs import as_vllms

_FOLDER = tempfile.TemporaryDirectory()


def hold_out():
    HOSTS["vllm"] = before(vllm.__version__)


def _holding(statements, line):
    return next(node for node in statements if node.end_lineno >= line)


def plant(role, old, new):
    """Edits a module for the version check, and runs the statement or method that changed anew."""
    module = importlib.import_module(name := VLLM.rows[-1].modules[role])
    source = Path(module.__file__).read_text()
    assert source.count(old) == 1, source.count(old)
    edited = Path(tempfile.mkdtemp(dir=_FOLDER.name), Path(module.__file__).name)
    edited.write_text(source.replace(old, new))
    module.__file__, locate = str(edited), Installed.source
    Installed.source = lambda self, wanted: edited if wanted == name else locate(self, wanted)

    line = source[: source.index(old) + len(old)].rstrip().count("\n") + 1
    top = _holding(ast.parse(edited.read_text()).body, line)
    member = _holding(top.body, line) if isinstance(top, ast.ClassDef) else top
    is_method = member is not top and isinstance(member, ast.FunctionDef)
    code = compile(ast.Module([member if is_method else top], []), edited, "exec")
    exec(code, vars(module), made := {})
    for key, value in made.items():
        if is_method:
            setattr(getattr(module, top.name), key, value)
        elif callable(value):
            patching._rebind(vars(module)[key], value)
        else:
            vars(module)[key] = value


HARMLESS = (  # (role, a line, what comes before it)
    ("layer", "        # 1.1: Process the multi-query part\n", "        assert self.prefix\n"),
    ("fla", "    beta_val = tl.sigmoid(b_val)\n", "    b_val = b_val * 1\n"),
    ("metadata", "    batch_ptr: torch.Tensor | None = None\n", "    novelty: int = 0\n"),
    ("cache", "    def allocate_slots(\n", "    def novel(self):\n        pass\n\n"),
)


def edit_harmlessly():
    for role, line, before_it in HARMLESS:
        plant(role, line, before_it + line)


def reorder_experts():
    """vLLM keeps the experts in reverse order, and its router knows."""
    method = importlib.import_module(VLLM.rows[-1].modules["moe method"]).UnquantizedFusedMoEMethod
    process, apply = method.process_weights_after_loading, method.apply

    def reverse(self, layer):
        for weights in (layer.w13_weight, layer.w2_weight):
            weights.data.copy_(weights.data.flip(0))
        process(self, layer)

    def reversed_ids(self, layer, topk_ids, **named):
        flipped = topk_ids.where(topk_ids < 0, len(layer.w2_weight) - 1 - topk_ids)
        return apply(self, layer=layer, topk_ids=flipped, **named)

    method.process_weights_after_loading, method.apply = reverse, as_vllms("apply", reversed_ids)
