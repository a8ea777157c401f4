"""SeaweedFS as an S3 server on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

KEY, READ_ONLY_KEY, SECRET = "dummy-writer", "dummy-reader", "dummy-secret"
_INSTALLED = Path(__file__).parents[2] / "build" / "seaweedfs" / "bin"
_PORTS = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def find_weed():
    return shutil.which("weed") or shutil.which("weed", path=_INSTALLED)


@contextmanager
def seaweed(folder):
    """Gives the S3 port."""
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in ((KEY, ["Admin", "Read", "List", "Write"]), (READ_ONLY_KEY, ["Read", "List"]))
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
    flags = {
        **ports,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": folder,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 64,
        "volume.minFreeSpace": "100MiB",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
    }
    command = [find_weed(), "server", *(f"-{name}={value}" for name, value in flags.items())]
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, cwd=folder, env={"PATH": os.defpath}, stdout=log, stderr=log)
    try:
        _wait_for(server, ports["s3.port"], folder / "log")
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()


def point_clients_at(url, patch):
    """Make this the only server that the environment leads to, for this process and its children."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        patch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        patch.setenv(name, value)


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _wait_for(server, port, log):
    opener, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/healthz", timeout=5):
            return
        time.sleep(0.1)
    raise AssertionError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
