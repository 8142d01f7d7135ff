"""Each variable has its values. Anything else counts as unset, and is reported."""

import pytest

from gdn_patch import settings
from gdn_patch.hosts import HOSTS


@pytest.mark.parametrize("name", settings.SWITCHES)
def test_only_a_clear_yes_or_no_counts(name):
    def meaning(value):
        environ = {name: value}
        return (
            settings.is_on(environ, name),
            settings.is_off(environ, name),
            settings.ignored(environ),
        )

    assert [meaning(value) for value in ("1", " True ", "on")] == [(True, False, [])] * 3
    assert [meaning(value) for value in ("0", "OFF", "no")] == [(False, True, [])] * 3
    assert meaning("") == (False, False, [])
    for value in ("disabled", "auto", "2"):
        said = f"{name}='{value}' counts as unset: it takes only 0 or 1"
        assert meaning(value) == (False, False, [said])


def test_half_reads_stay_as_applied_under_a_value_that_means_nothing():
    assert [settings.half_reads({settings.HALF_READS: "auto"}, x) for x in (True, False)] == [
        True,
        False,
    ]


def test_a_misspelt_name_is_reported_and_those_of_a_kubernetes_service_are_not():
    names = "DISABLED", "PORT", "SERVICE_HOST", "PORT_8000_TCP", "TUNING"
    assert settings.ignored({f"GDN_DECODE_{name}": "1" for name in names}) == [
        "GDN_DECODE_DISABLED has no effect: did you mean GDN_DECODE_DISABLE?"
    ]


@pytest.mark.download
def test_apply_status_and_the_server_report_it_and_strict_fails(env):
    odd, said = {"GDN_DECODE_DISABLE": "never"}, "GDN_DECODE_DISABLE='never' counts as unset"
    strict = odd | {"GDN_DECODE_STRICT": "1"}
    assert said in env.cli("apply", expect=1, **strict) and not env.private.exists()
    assert said in env.cli("apply", **odd) and said in env.cli("status", **odd)
    assert said in env.status(expect=5, **strict)["obstacles"][0]
    served = env.serve(**odd)
    assert served["ours"] and served["log"][1].startswith("WARNING") and said in served["log"][1]
    with pytest.raises(AssertionError, match=said):
        env.serve(**strict)
    (env.private / "record.json").unlink()
    assert not env.serve(GDN_DECODE_STRICT="maybe")["ours"]


@pytest.mark.download
def test_a_command_for_one_host_names_another_that_is_patched(env):
    (env.site / HOSTS["sglang"].private_package).mkdir()
    assert "SGLang is patched here: run `revert --host sglang`" in env.cli("revert")
    assert "run `status --host sglang`" in env.cli("status", expect=1)
