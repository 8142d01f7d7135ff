"""Hashes of a host's code that ignore comments, docstrings, formatting and the Python version."""

import ast
import functools
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..hosts.table import HostCode

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef

# In the hosts' kernels, every name that holds a slot's number has one of these.
_SLOT = re.compile("(?i)indices|state_i(dx|ndex)|slot|null_block|coord")
_PADDING = re.compile("(?i)null_block|pad_slot")
_SIZE = re.compile(r"\.(ndim|dim|shape|size|stride|numel)\b|\blen\(")


def _canonical(node: object) -> str:
    """Like ast.dump, whose output changes whenever Python adds a field."""
    if isinstance(node, list):
        return f"[{', '.join([_canonical(item) for item in node if not _says_nothing(item)])}]"
    if not isinstance(node, ast.AST):
        return repr(ascii(node) if isinstance(node, str) else node)
    if isinstance(node, ast.Constant):
        return repr(ascii(node.value))
    texts = [(name, _canonical(getattr(node, name, None))) for name in sorted(node._fields)]
    fields = [f"('{name}', {text})" for name, text in texts if text not in ("None", "[]")]
    return f"('{type(node).__name__}', [{', '.join(fields)}])"


def _says_nothing(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _bound_names(node: ast.AST) -> Iterator[str]:
    """What a module-level statement defines, imports or assigns; attributes count too."""
    if isinstance(node, Definition):
        yield node.name
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):  # registers them
        passed = [*node.value.args, *(keyword.value for keyword in node.value.keywords)]
        yield from (name.id for name in passed if isinstance(name, ast.Name))
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name | ast.Attribute) and not isinstance(node.ctx, ast.Load):
        yield node.id if isinstance(node, ast.Name) else node.attr
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound_names(child)


def _global_names(node: ast.AST) -> set[str]:
    nodes = list(ast.walk(node))
    names = [n for n in nodes if isinstance(n, ast.Name)]
    local = {n.arg for n in nodes if isinstance(n, ast.arg)}
    if isinstance(node, Function):
        local |= {n.id for n in names if isinstance(n.ctx, ast.Store)}
    return {n.id for n in names} - local


def _own_attributes(function: Function) -> set[str]:
    return {
        node.attr
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
    }


def _names_a_slot(node: ast.AST) -> bool:
    names = (getattr(n, field, None) for n in ast.walk(node) for field in ("id", "arg", "attr"))
    return any(_SLOT.search(name) for name in names if name)


def _on_slots(node: ast.AST) -> Iterator[ast.AST]:
    """The parts that compute with a slot's number, and the conditions under which they run."""
    if not _names_a_slot(node):
        return
    if isinstance(node, ast.If | ast.While):
        yield node if _names_a_slot(node.test) else node.test
    if isinstance(node, ast.arguments):
        yield from node.defaults
    elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.keyword | ast.Compare):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _on_slots(child)


def _padding_rules(node: ast.AST) -> Iterator[str]:
    """The values that mark a row as padding, and the tests for them, without the slots' names."""
    match node:
        case ast.Compare(slot, [test], [value]) if _names_a_slot(slot):
            mark = ast.unparse(value)
            is_mark = mark.lstrip("-").isdecimal() or _PADDING.search(mark)
            if is_mark and not _SIZE.search(ast.unparse(slot)):
                yield f"{type(test).__name__} {mark}"
        case ast.Call(ast.Attribute(table, "fill_"), [value]) if _names_a_slot(table):
            yield f"fill {ast.unparse(value)}"
        case (
            ast.keyword(str(name), value)
            | ast.Assign([ast.Name(name)], value)
            | ast.AnnAssign(ast.Name(name), _, ast.expr() as value)
        ) if _PADDING.match(name):
            yield f"{name} = {ast.unparse(value)}"
        case ast.arguments():
            defaults = _defaults(node).items()
            yield from (f"{n} = {ast.unparse(x)}" for n, x in defaults if x and _PADDING.match(n))


def _defaults(signature: ast.arguments) -> dict[str, ast.expr | None]:
    """By parameter, in order."""
    positional = [*signature.posonlyargs, *signature.args]
    values = [*[None] * (len(positional) - len(signature.defaults)), *signature.defaults]
    pairs = zip([*positional, *signature.kwonlyargs], values + signature.kw_defaults, strict=True)
    return {parameter.arg: value for parameter, value in pairs}


def _single_imports(statement: ast.stmt) -> Iterable[ast.stmt]:
    """Split `import a, b`, so that a name's neighbours and their order do not count."""
    if isinstance(statement, ast.Import):
        return [ast.Import([alias]) for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        return [ast.ImportFrom(statement.module, [a], statement.level) for a in statement.names]
    return [statement]


def _repeats_import(statement: ast.stmt, earlier: Sequence[ast.stmt]) -> bool:
    is_import = isinstance(statement, ast.Import | ast.ImportFrom)
    return is_import and bool(earlier) and ast.dump(earlier[-1]) == ast.dump(statement)


class Module:
    def __init__(self, source: bytes):
        self.bindings: dict[str, list[ast.stmt]] = defaultdict(list)
        self.functions: list[Function] = []  # methods too
        # Most of a module's fingerprints cover the same statements.
        self._canonical = functools.cache(_canonical)
        self._globals = functools.cache(_global_names)
        for top in ast.parse(source).body:
            for statement in _single_imports(top):
                for name in set(_bound_names(statement)):
                    if not _repeats_import(statement, self.bindings[name]):
                        self.bindings[name].append(statement)
            members = top.body if isinstance(top, ast.ClassDef) else [top]
            self.functions += [member for member in members if isinstance(member, Function)]

    @functools.cached_property
    def _uses(self) -> dict[Function, set[str]]:
        return {f: self._globals(f) | _own_attributes(f) for f in self.functions}

    def find(self, code: HostCode) -> Sequence[ast.stmt]:
        if code.kind == "callers":
            return [f for f in self.functions if code.name in self._uses[f]]
        if code.name.isupper():
            return self.bindings[code.name]
        classes = [c for c in self.bindings[code.name] if isinstance(c, ast.ClassDef)]
        return classes or [f for f in self.functions if f.name == code.name]

    def covered(self, code: HostCode) -> list[Sequence[ast.AST]]:
        """The code and, transitively, each module-level name that it uses."""
        functions = self.find(code)
        reached = {code.name, *(f.name for f in functions if isinstance(f, Definition))}
        reached = reached.union(*map(self._globals, functions))
        pending = list(reached)
        while pending:
            for statement in self.bindings[pending.pop()]:
                new = self._globals(statement) - reached
                reached |= new
                pending += new
        covered: list[Sequence[ast.AST]] = [
            functions,
            *(self.bindings[name] for name in sorted(reached)),
        ]
        if code.kind == "padding":
            constants = [self.bindings[name] for name in sorted(filter(_SLOT.search, reached))]
            parts = [part for nodes in covered for node in nodes for part in _on_slots(node)]
            covered = [parts, *constants]
        return covered

    def fingerprint(self, code: HostCode) -> str:
        """A hash. The narrow kinds are short enough to stand as text."""
        if code.kind == "seam":
            return ""
        if code.kind == "fields":
            return " ".join(name for found in self.find(code) for name in _fields(found))
        if code.kind == "padding rule":
            nodes = (n for part in self.covered(code) for top in part for n in ast.walk(top))
            return "; ".join(sorted({rule for node in nodes for rule in _padding_rules(node)}))
        parts = (f"[{', '.join(map(self._canonical, nodes))}]" for nodes in self.covered(code))
        return hashlib.sha256(f"[{', '.join(parts)}]".encode()).hexdigest()[:16]


def _fields(owner: ast.stmt) -> list[str]:
    members = owner.body if isinstance(owner, ast.ClassDef) else ()
    return [ast.unparse(member.target) for member in members if isinstance(member, ast.AnnAssign)]


def misfit(code: HostCode, found: ast.stmt) -> str | None:
    """How its parameters or fields differ from those that we use."""
    if code.parameters is None:
        return None
    if isinstance(found, ast.ClassDef):
        lost = [name for name in code.parameters if name not in _fields(found)]
        return f"{code.name} has lost {', '.join(lost)}" if lost else None
    if not isinstance(found, Function):
        return f"{code.name} is no function"
    names = tuple(node.arg for node in ast.walk(found.args) if isinstance(node, ast.arg))
    if code.kind == "seam":
        defaults, count = _defaults(found.args), len(code.parameters)
        fits = (*defaults,)[:count] == code.parameters and all([*defaults.values()][count:])
    else:
        fits = code.parameters == tuple(name for name in names if name not in code.optional)
    return None if fits else f"{code.name} has other parameters ({', '.join(names)})"
