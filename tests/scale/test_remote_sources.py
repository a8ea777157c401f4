import logging

import h5py
import numpy as np
import pytest

import shardkit
from tests.cli.running import run
from tests.scale.bucket import Bucket, files_in, without_sources
from tests.scale.sources import write_sources
from tests.webserver import WebServer
from tests.write.folders import convert, cut_short, pixels_of, write_images

PASSWORD, TOKEN = "hun" + "ter2", "ses" + "ame"
ON_THE_WEB = ["tables/exact.csv", "rows.npy", "fortran.npy", "plain.npz", "packed.npz", "rows.h5", "videos/1.mp4"]
ON_THE_WEB += ["tars/{0..1}.tar", "dataset"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture(scope="module")
def uploaded(s3_server, sources):
    return Bucket(s3_server.target, "sources").upload(sources, "all")


def signed(server, name):
    return f"{server.url.replace('://', f'://ann:{PASSWORD}@')}/{name}?signature={TOKEN}"


def assert_alike(tmp_path, local, remote, **remote_options):
    options = {"shards": 2, "backend": "sequential"}
    convert(local[0], tmp_path / "local", **options, **local[1])
    convert(remote, tmp_path / "remote", **options, **remote_options)
    assert without_sources(files_in(tmp_path / "remote")) == without_sources(files_in(tmp_path / "local"))
    assert convert(remote, tmp_path / "remote", **options, **remote_options).status == "unchanged"


@pytest.mark.parametrize("name", [*ON_THE_WEB, "photos", "photos/val/", "videos", "tars", "tars/*.tar"])
def test_a_source_on_s3_gives_the_bytes_of_a_local_one(sources, uploaded, tmp_path, name):
    assert_alike(tmp_path, (f"{sources}/{name}", {}), f"{uploaded}/{name}")


@pytest.mark.parametrize("name", ON_THE_WEB)
def test_a_source_on_the_web_gives_the_bytes_of_a_local_one(sources, tmp_path, name):
    with WebServer(sources) as server:
        assert_alike(tmp_path, (f"{sources}/{name}", {}), signed(server, name))
    assert all(path.endswith(TOKEN) for path, _ in server.sent)


def test_joins_several_folders_and_roots_on_s3(sources, uploaded, tmp_path):
    for number, names in enumerate([["image={}/left", "mask={}/right"], ["{}/left", "{}/photos/val/cat"]]):
        local, remote = ([name.format(root) for name in names] for root in (sources, uploaded))
        assert_alike(tmp_path / str(number), (local, {}), remote)
    table = sources / "tables" / "stems.csv"
    assert_alike(tmp_path, (table, {"root": sources / "left"}), table, root=f"{uploaded}/left")


def test_a_listing_of_over_a_thousand_objects_is_whole_and_takes_a_few_requests(bucket, proxy, tmp_path):
    data = (write_images(tmp_path, [0]) / "cat" / "0.png").read_bytes()
    names = [f"cat/{number}.png" for number in range(1050)] + ["dog/0.png"]
    bucket.system.pipe({f"{bucket.url}/many/{name}": data for name in names})
    assert convert(f"{bucket.url}/many/cat", tmp_path / "flat", dry_run=True).samples == 1050
    assert len(proxy.seen) < 60
    convert(f"{bucket.url}/many", tmp_path / "out")
    assert list(shardkit.open(tmp_path / "out").names) == names


def test_a_changed_object_is_noticed(bucket, tmp_path):
    url = bucket.upload(write_images(tmp_path / "photos", range(4)), "photos")
    convert(url, tmp_path / "out")
    data = bucket.system.cat_file(f"{url}/cat/0.png")
    bucket.system.pipe_file(f"{url}/cat/0.png", data[:-1] + b"\0")
    with pytest.raises(shardkit.DataError, match="files differ"):
        convert(url, tmp_path / "out")


def test_empty_large_and_missing_objects_are_named(bucket, tmp_path):
    url = bucket.upload(write_images(tmp_path / "photos", range(4)), "photos")
    bucket.system.pipe({f"{url}/cat/empty.png": b"", f"{url}/cat/large.png": bytes(5000)})
    skipped = convert(url, tmp_path / "out", on_error="skip", max_sample_bytes=2000).skipped
    assert [entry["name"] for entry in skipped] == ["cat/empty.png", "cat/large.png"]
    assert "above the limit" in skipped[1]["reason"]
    with pytest.raises(shardkit.StorageError, match="phtoos: there is no such file or folder"):
        convert(f"{bucket.url}/phtoos", tmp_path / "other")


def test_hdf5_that_refers_to_other_files_is_refused(tmp_path):
    with h5py.File(tmp_path / "linked.h5", "w") as file:
        file["x"], file["y"] = np.arange(4), h5py.ExternalLink("other.h5", "x")
    with WebServer(tmp_path) as server, pytest.raises(shardkit.DataError, match="y lies in other files"):
        convert(f"{server.url}/linked.h5", tmp_path / "out")


@pytest.mark.parametrize("form", ["urls", "root", "braces"])
def test_files_on_the_web_are_converted_and_no_credential_is_kept_or_shown(tmp_path, caplog, form):
    caplog.set_level(logging.DEBUG, "shardkit")
    cut_short(write_images(tmp_path, range(6), classes=("web",)) / "web" / "3.png")
    with WebServer(tmp_path) as server:
        cells = [signed(server, f"web/{n}.png") if form == "urls" else f"{n}.png" for n in range(6)]
        (tmp_path / "table.csv").write_text("image\n" + "\n".join(cells))
        source = signed(server, "web/{0..5}.png") if form == "braces" else tmp_path / "table.csv"
        command = ["convert", source, tmp_path / "out", "--workers", 1, "--json"]
        command += ["--root", signed(server, "web")] * (form == "root")
        failed, done = run(*command), run(*command, "--on-error", "skip")
    assert failed.status == 1
    assert f"{server.url}/web/3.png" in failed.err
    assert done.json()["skipped"] == 1
    dataset = shardkit.open(tmp_path / "out")
    np.testing.assert_array_equal([dataset[n]["image"] for n in range(5)], [pixels_of(n) for n in (0, 1, 2, 4, 5)])
    shown = repr((failed, done, caplog.text, files_in(tmp_path / "out")))
    assert PASSWORD not in shown
    assert TOKEN not in shown


def test_a_table_may_name_objects_and_keeps_urls_beside_its_own_files_as_text(sources, uploaded, tmp_path):
    (tmp_path / "remote.csv").write_text("image\n" + "".join(f"{uploaded}/left/{n}.png\n" for n in range(5)))
    convert(tmp_path / "remote.csv", tmp_path / "remote")
    np.testing.assert_array_equal(shardkit.open(tmp_path / "remote")[4]["image"], pixels_of(4))
    (tmp_path / "both.csv").write_text(f"image,url\n{sources}/left/0.png,{uploaded}/left/0.png\n")
    convert(tmp_path / "both.csv", tmp_path / "both")
    assert shardkit.open(tmp_path / "both")[0]["url"] == f"{uploaded}/left/0.png"


def test_whole_files_need_no_ranges_and_a_dead_link_is_never_skipped(sources, tmp_path):
    with WebServer(sources) as server:
        server.fault = lambda path: "whole"
        assert convert(f"{server.url}/tables/exact.csv", tmp_path / "out").samples == 5
        (tmp_path / "dead.csv").write_text(f"image\n{server.url}/left/0.png\n{server.url}/left/9.png\n")
        with pytest.raises(shardkit.StorageError, match=r"9\.png: cannot read it: it does not exist"):
            convert(tmp_path / "dead.csv", tmp_path / "dead", on_error="skip")
        with pytest.raises(shardkit.StorageError, match="HTTP has no folders"):
            convert(f"{server.url}/left", tmp_path / "folder")
