"""The NumPy Loader under JAX, in two real processes on loopback, so that JAX's threads stay out of the tests' own."""

import json
import os
import socket
import subprocess
import sys

import pytest

import shardkit
from tests.datasets import write_numbered

PROGRAM = """
import json, sys
import jax, jax.numpy as jnp, numpy as np
import shardkit

path, address, rank = sys.argv[1:]
loader = shardkit.Loader(path, 4, shuffle=True, even_batches=True)
alone = len(loader)  # Which must not start JAX's backends.
jax.config.update("jax_cpu_collectives_implementation", None)  # They would listen on the host's own address.
jax.distributed.initialize(
    address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
seen = [batch["__index__"].tolist() for batch in loader]

options = {"world_size": 1, "io": shardkit.IOOptions(memory="200kB")}
aliased, sums = [], []
def put(batch, rng):
    moved = jax.device_put(batch)
    aliased.append(moved["x"].unsafe_buffer_pointer() == batch["x"].ctypes.data)
    return moved
kept = list(shardkit.Loader(path, 2, dtype=jnp.float32, batch_transform=put, **options))

@jax.jit
def slowly(before, batch):
    waited = jax.lax.fori_loop(0, 20, lambda _, square: jnp.tanh(square @ square), before)
    return waited, (batch["x"] + waited[0, 0]).mean(1)
square = jnp.zeros((256, 256))
for batch in shardkit.Loader(path, 2, dtype=jnp.float32, **options):
    square, means = slowly(square, batch)
    sums.append(means)

half = next(iter(shardkit.Loader(path, 3, dtype=jnp.bfloat16, world_size=1)))["x"]
print(json.dumps({
    "alone": alone, "seen": seen, "aliased": all(aliased), "torch": "torch" in sys.modules,
    "kept": np.concatenate([np.asarray(batch["x"]).mean(1) for batch in kept]).tolist(),
    "read late": np.concatenate(sums).tolist(),
    "half": [half.dtype.name, half[:, 0].astype(float).tolist()],
}))
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("jax"), [21], width=2**14)


@pytest.fixture(scope="module")
def ranks(path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.path.dirname(os.path.dirname(shardkit.__file__))}
    commands = [[sys.executable, "-c", PROGRAM, path, address, rank] for rank in "01"]
    processes = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for command in commands]
    try:
        return [json.loads(process.communicate(timeout=200)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_jaxs_processes_are_the_ranks(path, ranks):
    order = [at for batch in shardkit.Loader(path, 8, shuffle=True, world_size=1) for at in batch["__index__"]]
    for found in ranks:
        assert (found["alone"], found["torch"]) == (6, False)
    steps = zip(*(found["seen"] for found in ranks), strict=True)
    assert [at for step in steps for batch in step for at in batch] == [*order, -1]


def test_batches_stay_valid_while_jax_shares_their_memory_or_reads_it_late(ranks):
    for found in ranks:
        assert found["aliased"]
        assert found["kept"] == found["read late"] == list(range(21))


def test_jaxs_bfloat16_is_a_dtype(ranks):
    assert ranks[0]["half"] == ["bfloat16", [0, 1, 2]]
