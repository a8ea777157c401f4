import os

import pytest

from shardkit.storage.remote import requests
from tests.loopback import be_impatient


@pytest.fixture(autouse=True)
def fresh_endpoints(monkeypatch):
    """Each test's requests follow its own settings, and go through no proxy but its own."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    be_impatient(monkeypatch)
    requests._shared.cache_clear()
    yield
    requests._shared.cache_clear()
