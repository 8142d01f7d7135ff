import logging
import os
from unittest import mock

import pytest

from gdn_decode import tuning
from support.plain_layer import as_patched


@pytest.fixture(autouse=True)
def patched(caplog):
    caplog.set_level(logging.INFO)
    with as_patched("0.36.0"), mock.patch.dict(os.environ), mock.patch.dict(tuning.users()):
        yield
