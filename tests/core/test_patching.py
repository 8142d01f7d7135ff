import functools
import sys
from types import ModuleType

import pytest

from gdn_patch.server import patching


def doubled(stock, *arguments):
    return 2 * stock(*arguments)


def make_class():
    members = {"method": lambda _: 1, "of_class": classmethod(lambda _: 1)}
    return type("Host", (), members | {"static": staticmethod(lambda: 1)})


@pytest.mark.parametrize("name", ["method", "of_class", "static"])
def test_a_member_keeps_its_kind_and_comes_back(name):
    before = vars(owner := make_class())[name]
    for _ in range(2):
        patching.replace(owner, name, doubled)
    assert getattr(owner(), name)() == 2
    patching.restore_all()
    assert vars(owner)[name] is before


def test_a_second_hook_on_a_name_is_an_error_that_names_both():
    def tripled(stock, owner):
        return 3 * stock(owner)

    patching.replace(owner := make_class(), "method", doubled)
    with pytest.raises(RuntimeError, match=r"Host\.method .*doubled and .*tripled"):
        patching.replace(owner, "method", tripled)
    assert owner().method() == 2


def test_a_lasting_patch_and_one_on_an_instance_stay():
    patching.replace(owner := make_class(), "method", doubled)
    patching.replace(owner, "method", doubled, lasting=True)
    patching.replace_on(instance := owner(), "method", doubled)
    patching.restore_all()
    assert (owner().method(), instance.method()) == (2, 4)


def test_under_anothers_wrapper_ours_falls_idle_and_theirs_stays():
    patching.replace(owner := make_class(), "method", doubled)
    ours = owner.method
    owner.method = functools.wraps(ours)(lambda self: ours(self) + 10)
    patching.restore_all()
    assert owner().method() == 11


def test_a_function_is_swapped_under_each_name_that_it_was_imported_by(monkeypatch):
    home, early, late = modules = [ModuleType(name) for name in ("_home", "_early", "_late")]
    for module in modules:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    home.function = early.alias = before = lambda: 1
    patching.replace_everywhere(home, "function", doubled)
    late.alias = home.function
    assert early.alias() == 2
    patching.restore_all()
    assert home.function is early.alias is late.alias is before
