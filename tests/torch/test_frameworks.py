"""Real two-process runs over gloo on the loopback interface. `training.py` is the program that they run."""

import json
import socket
import sys
from functools import cache

import pytest

from tests.datasets import write_numbered
from tests.torch.helpers import output_of, start_python
from tests.torch.trainers import EVALUATED, write_pictures
from tests.torch.training import BATCH_SIZE, EPOCHS

SHARDS = {"uneven": [10, 10, 3], "single": [17]}  # With 17, the last two steps must share what is left.
LAUNCHERS = {"ddp": "torchrun", "accelerate": "torchrun", "lightning": "lightning"}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Each rank's results from a launcher, which is started once for all tests."""

    @cache
    def started(launcher):
        root = tmp_path_factory.mktemp(launcher)
        for name, counts in SHARDS.items():
            write_numbered(root / "data" / name, counts)
        write_pictures(root / "pictures")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "random"}
        env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            "--master-port",
            port,
        ]
        program = ["-m", "tests.torch.training", launcher, root]
        output_of(start_python(*(torchrun if launcher == "torchrun" else []), *program, env=env))
        return [json.loads((root / f"rank-{rank}.json").read_text()) for rank in range(2)]

    return started


@pytest.mark.parametrize("dataset", SHARDS)
@pytest.mark.parametrize("framework", LAUNCHERS)
def test_each_sample_once_reshuffled_and_resumed_to_the_same_weights(launch, framework, dataset):
    ranks = [results[f"{framework}-{dataset}"] for results in launch(LAUNCHERS[framework])]
    samples, unbroken = sum(SHARDS[dataset]), [runs["0"] for runs in ranks]
    steps = -(-samples // (2 * BATCH_SIZE))
    assert [len(run["seen"]) for run in unbroken] == [EPOCHS * steps] * 2
    assert unbroken[0]["weights"] == unbroken[1]["weights"]

    epochs = [
        tuple(position for run in unbroken for batch in run["seen"][first : first + steps] for position in batch)
        for first in range(0, EPOCHS * steps, steps)
    ]
    assert [sorted(order) for order in epochs] == [list(range(samples))] * EPOCHS
    assert len(set(epochs)) == EPOCHS

    for runs in ranks:
        for stop in (steps + 1, 2 * steps):
            assert runs[str(stop)]["seen"] == runs["0"]["seen"][stop:]
            assert runs[str(stop)]["weights"] == runs["0"]["weights"]


def test_lightning_resumes_from_its_checkpoint_after_an_epoch(launch):
    for results in launch("lightning"):
        resumed, unbroken = results["after-epoch"], results["lightning-uneven"]["0"]
        assert (resumed["seen"], resumed["weights"]) == (unbroken["seen"][3:], unbroken["weights"])


def test_lightning_validates_each_sample_once(launch):
    validated = [position for rank in launch("lightning") for position in rank["lightning-uneven"]["0"]["validated"]]
    assert sorted(validated) == list(range(23))


def test_arguments_override_a_process_group_and_contradicting_variables_are_refused(launch):
    for rank, results in enumerate(launch("torchrun")):
        assert results["rules"]["alone"] == list(range(23))
        message = f"group says rank {rank} of 2, but the environment says RANK={rank}, WORLD_SIZE=3"
        assert message in results["rules"]["contradicted"]


def test_accelerate_accumulates_and_schedules_as_with_a_dataloader(launch):
    for results in launch("torchrun"):
        ours, theirs = (results["accumulated"][name] for name in ("loader", "dataloader"))
        assert ours["syncs"] == theirs["syncs"] == [False, True, False, True, True] * 2
        assert ours["rates"] == pytest.approx(theirs["rates"]) and ours["rates"][-1] == 0 < ours["rates"][-2]
        assert ours["weights"] == pytest.approx(theirs["weights"], abs=1e-6)
        assert ours["gathered"] == [list(range(count)) for count in (*EVALUATED, 3)]
        for stop in (5, 7):
            resumed = results["accumulated"][str(stop)]
            assert (resumed["rates"], resumed["weights"]) == (ours["rates"][stop:], ours["weights"])


def test_a_scheduler_that_would_run_too_fast_earns_one_warning(launch):
    for results in launch("torchrun"):
        (warning,), cured, not_stepped = results["warned"]
        assert "2 times too fast" in warning and "split_batches=True" in warning
        assert cured == not_stepped == []


def test_the_trainer_trains_as_with_a_dataloader(launch):
    for results in launch("torchrun"):
        ours, theirs = (results["trainer"][name] for name in ("loader", "dataloader"))
        assert ours["rates"] == theirs["rates"] and len(ours["rates"]) == 6
        assert ours["weights"] == pytest.approx(theirs["weights"], abs=1e-6)


@pytest.mark.parametrize("step", [2, 3, 4])  # An epoch is three steps.
def test_the_trainer_resumes_to_the_same_weights(launch, step):
    for results in launch("torchrun"):
        assert results["trainer-resumed"][str(step)] == results["trainer-resumed"]["0"]


def test_the_trainer_evaluates_and_predicts_each_sample_once(launch):
    for results in launch("torchrun"):
        evaluated = results["trainer-evaluated"]
        assert evaluated["found"] == pytest.approx(evaluated["expected"], abs=1e-5)
        assert results["trainer-detected"] == [[at] * at for at in range(7)]
