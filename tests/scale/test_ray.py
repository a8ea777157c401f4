import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.webserver import WebServer
from tests.write.folders import contents, convert, write_images


def test_a_task_that_holds_the_only_core_converts_and_loads_within_it(tmp_path):
    convert(write_images(tmp_path / "photos", range(12)), tmp_path / "local", shards=3)
    # Without this file Ray asks the clouds' metadata services where it runs, even with usage reporting off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    escaped = []
    # Ray's sockets need a short path. Any web request that it still made would end at the trap.
    with tempfile.TemporaryDirectory() as short, WebServer(short) as trap:
        trap.fault = lambda path: escaped.append(path) or "403"
        env = {
            **{name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
            **dict.fromkeys(("http_proxy", "https_proxy"), trap.url),
            "no_proxy": "127.0.0.1,localhost",
            "HOME": str(tmp_path),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # Or its workers wait for as long as other tests keep the cores busy.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps it on loopback.
        }
        command = [sys.executable, Path(__file__).with_name("ray_job.py"), tmp_path, short]
        ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)
    assert ended.returncode == 0, ended.stderr
    seen = json.loads(ended.stdout.splitlines()[-1])
    assert set(seen.pop("hosts")) <= {"127.0.0.1", "::1"}
    assert seen == {"positions": list(range(12)), "threads": 1, "cores": 1, "converted_in_task": True}
    assert contents(tmp_path / "in-task") == contents(tmp_path / "on-backend") == contents(tmp_path / "local")
    assert escaped == []
