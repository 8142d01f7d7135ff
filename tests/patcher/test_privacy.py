"""No secret among a server's flags or variables reaches our output."""

import json

import pytest

from gdn_patch.privacy import Secrets

SECRET = "c2Vj+r3t=="


@pytest.mark.parametrize(
    "flags",
    [
        ["--api-key", SECRET],
        [f"--api_key={SECRET}"],
        ["--api-k", "first", SECRET, "--api-key", "other"],
        ["--hf-token", f"{SECRET}\n"],
        ["--watermark-config", json.dumps({"key": SECRET})],
        ["--watermark-config.key", SECRET],
        ["--kv-transfer-config", json.dumps({"extra": {"connection": SECRET}})],
        ["--speculative-config", json.dumps({"model": f"https://me:{SECRET}@host/m"})],
        ["--a-flag-of-tomorrow", SECRET],
        [f"HF_TOKEN={SECRET}"],
    ],
    ids=str,
)
def test_however_the_flag_is_spelt(flags):
    secrets = Secrets(flags, {})
    assert "c2Vj" not in json.dumps(secrets.shown(flags))
    assert "c2Vj" not in secrets.hide(f"{flags} {' '.join(flags)} {json.dumps(flags)}")


def test_from_a_config_file_or_a_variable_and_however_short():
    secrets = Secrets([], {"AWS_SECRET_ACCESS_KEY": "aws1", "TOKENIZERS_PARALLELISM": "false"})
    secrets.learn({"api_key": ["123", "a"], "watermark_config": {"key": 987654321}, "seed": 12345})
    assert secrets.hide("aws1 123 a 987654321, and 12345 is false") == (
        "*** *** *** ***, and 12345 is false"
    )


def test_what_shapes_the_speed_stays_readable():
    flags = ["--max-num-batched-tokens", "8k", "-tp", "2", "-O3", "--kv_cache_dtype=fp8"]
    flags += ["-sc", '{"method": "mtp", "num_speculative_tokens": 3}', "-cc.mode=0", "--no-x"]
    assert Secrets(flags, {}).shown(flags) == flags
    assert Secrets([], {}).shown(["--api-key", "123"]) == ["--api-key", "***"]
