import pytest

from shardkit.parallel import system as machine


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": "5000", "slurm/job/step/memory.max": "max"}),
        ("3:cpu:/other\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "5000", "other/memory.max": "1"}),
        ("0::/", {"memory.max": "5000"}),
    ],
)
def test_a_limit_on_any_enclosing_control_group_counts(tmp_path, monkeypatch, own, limits):
    lay_out(tmp_path, monkeypatch, own, limits)
    assert machine.available_memory() == 5000


@pytest.mark.parametrize(
    ("own", "limits", "cores"),
    [
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("0::/pod/box", {"pod/cpu.max": "800000 100000", "pod/box/cpu.max": "5000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "max 100000", "other/cpu.max": "100000 100000"}, 64),
        ("2:cpu,cpuacct:/job/step", {"cpu/job/cpu.cfs_quota_us": "200000", "cpu/job/cpu.cfs_period_us": "50000"}, 4),
        ("2:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "50000"}, 64),
    ],
)
def test_a_cpu_quota_on_any_enclosing_control_group_counts(tmp_path, monkeypatch, own, limits, cores):
    lay_out(tmp_path, monkeypatch, own, limits)
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    assert machine.usable_cores() == cores


def lay_out(folder, monkeypatch, own, limits):
    for name, text in {**limits, "own": own}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUPS", folder)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", folder / "own")
