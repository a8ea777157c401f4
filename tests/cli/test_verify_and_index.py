import json

from tests.cli.running import run
from tests.formats.foreign import tar_bytes
from tests.formats.samples import name_of, png, values_of, write_dataset


def test_verify_then_rebuild(tmp_path):
    shard = write_dataset(tmp_path, "tar", 12, 1).shards[0].name
    (tmp_path / "index.bin").unlink()
    status, out, _ = run("verify", tmp_path)
    assert status == 1 and "shardkit index" in out
    assert run("index", tmp_path)[:2] == (0, f"{tmp_path}: indexed 12 samples in 1 tar shard\n")
    status, out, _ = run("verify", tmp_path)
    assert status == 0 and "OK, 12 samples" in out
    (tmp_path / shard).unlink()
    status, out, _ = run("verify", tmp_path)
    assert status == 1 and shard in out and name_of(11) in out and "and 2 more" in out
    status, out, _ = run("verify", tmp_path, "--json")
    assert (status, json.loads(out)["ok"]) == (1, False)
    assert len(json.loads(out)["datasets"][0]["problems"][0]["samples"]) == 12


def test_index_in_place(tmp_path):
    shard = tmp_path / "a.tar"
    shard.write_bytes(tar_bytes([("a.png", png(values_of(0)["image"]))]))
    assert "--image png" in run("index", shard, "-o", tmp_path / "idx")[2]
    status, out, _ = run("index", shard, "-o", tmp_path / "idx", "--image", "png", "--json")
    assert (status, json.loads(out)["datasets"][0]["fields"][0]["shape"]) == (0, [3, 4, 3])
    for arguments in ([shard], [shard, shard], [tmp_path / "*.tar"], [shard, "-o", shard]):
        status, _, error = run("index", *arguments)
        assert status == 2 and "-o" in error


def test_a_repeated_role_adds_up(tmp_path):
    picture = png(values_of(0)["image"])
    (tmp_path / "a.tar").write_bytes(tar_bytes([("a.left.png", picture), ("a.right.png", picture)]))
    roles = "--image", "left.png", "--image", "right.png"
    (dataset,) = run("index", tmp_path / "a.tar", "-o", tmp_path / "idx", *roles, "--json").json()["datasets"]
    assert [field["role"] for field in dataset["fields"]] == ["image", "image"]
