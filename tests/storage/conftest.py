import os
import ssl

import pytest
import trustme

from shardkit.storage.remote import requests
from tests.loopback import be_impatient


@pytest.fixture
def tls(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    return context


@pytest.fixture(autouse=True)
def fresh_endpoints(monkeypatch):
    """Each test's requests follow its own settings, and go through no proxy but its own."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    be_impatient(monkeypatch)
    requests._shared.cache_clear()
    yield
    requests._shared.cache_clear()
