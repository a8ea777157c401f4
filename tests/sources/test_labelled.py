"""NetCDF and Zarr. The NetCDF library itself writes the files, and says what their values are."""

import sys
import zipfile

import h5py
import netCDF4
import numpy as np
import pytest
import xarray
import zarr

import shardkit
from shardkit.errors import DataError, MissingExtraError
from shardkit.options import SourceOptions
from shardkit.sources.arrays import hdf5
from tests.sources.making import listed, values

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:.*Zarr V3 specification")
HOURS = [f"2020-01-01T0{hour}:00:00" for hour in range(5)]


def converted(source, out, **options):
    shardkit.convert(source, out, workers=1, progress=False, **options)
    return shardkit.open(out)


def packed(path, form="NETCDF4", dimensions=("time", "latitude", "longitude"), start=0, name="t2m", calendar=None):
    """A file like ERA5's older ones, with every axis as long as time. Returns its values, time first."""
    with netCDF4.Dataset(path, "w", format=form) as file:
        for dimension in dimensions:
            file.createDimension(dimension, 5)
            file.createVariable(dimension, "i4", dimension)[:] = np.arange(5) + start
        file["time"].setncatts({"units": "hours since 2020-01-01", "calendar": calendar or "gregorian"})
        variable = file.createVariable(name, "i2", dimensions, fill_value=-32767)
        variable.setncatts({"scale_factor": -0.002, "add_offset": 280.0})
        values = np.random.default_rng(start).uniform(250, 310, (5, 5, 5))
        variable[:] = np.ma.masked_greater(values, 305)
        file.createVariable("land", "f4", [each for each in dimensions if each != "time"])[:] = 1
        return np.moveaxis(variable[:].filled(np.nan), dimensions.index("time"), 0)


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.nc", "NETCDF3_64BIT_OFFSET"), ("a.nc", "NETCDF4"), ("a.h5", "NETCDF4_CLASSIC"), ("a", "NETCDF3_CLASSIC")],
)
def test_packed_values_are_unpacked_or_refused_whatever_the_suffix(tmp_path, monkeypatch, name, form):
    truth = packed(tmp_path / name, form)
    ds = converted(tmp_path / name, tmp_path / "out")
    assert set(ds.fields) == {"t2m", "time"}
    assert np.isnan(truth).any()
    np.testing.assert_allclose(ds.column("t2m"), truth)
    assert ds.column("time").tolist() == HOURS
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(MissingExtraError, match="'xarray' extra"):
        converted(tmp_path / name, tmp_path / "bare", on_error="skip")


def test_time_gives_the_samples_wherever_it_lies_and_in_any_calendar(tmp_path):
    truth = packed(tmp_path / "a.nc", dimensions=("latitude", "longitude", "time"), calendar="360_day")
    result = shardkit.convert(tmp_path / "a.nc", tmp_path / "out", workers=1, progress=False)
    ds = shardkit.open(tmp_path / "out")
    np.testing.assert_allclose(ds.column("t2m"), truth)
    assert ds.column("time").tolist() == HOURS
    assert "same in every sample: land" in result.notices[0]


def test_files_follow_one_another_in_any_number_of_workers(tmp_path):
    (tmp_path / "in").mkdir()
    truth = [
        packed(tmp_path / f"in/{n}.nc", form, start=5 * n) for n, form in enumerate(["NETCDF4", "NETCDF3_CLASSIC"])
    ]
    one = converted(tmp_path / "in", tmp_path / "one", shards=3)
    shardkit.convert(tmp_path / "in", tmp_path / "two", shards=3, workers=2, progress=False)
    assert shardkit.open(tmp_path / "two").manifest.id == one.manifest.id
    np.testing.assert_allclose(one.column("t2m"), np.concatenate(truth))
    assert one.names[5] == "1.nc:0"


def era5_of_today(name="t2m"):
    values = np.random.default_rng(0).random((5, 6, 7), np.float32)
    coordinates = {"valid_time": np.array(HOURS, "M8[ns]"), "latitude": np.arange(6.0), "longitude": np.arange(7.0)}
    coordinates |= {"number": 0, "expver": ("valid_time", ["0001"] * 4 + ["0005"])}
    return xarray.Dataset({name: (("valid_time", "latitude", "longitude"), values)}, coordinates)


@pytest.mark.parametrize("form", ["netcdf", 2, 3])
def test_the_era5_of_today_converts_from_netcdf_and_zarr(tmp_path, form):
    data, path = era5_of_today(), tmp_path / "era5"
    if form == "netcdf":
        data.to_netcdf(path, engine="netcdf4", encoding={"t2m": {"zlib": True, "chunksizes": (2, 3, 7)}})
    else:
        encoding = {"t2m": {"dtype": "int16", "scale_factor": 1e-4, "_FillValue": -1, "chunks": (2, 3, 7)}}
        data.to_zarr(path, zarr_format=form, encoding=encoding)
    ds = converted(path, tmp_path / "out", crop="6x7")
    assert set(ds.fields) == {"t2m", "valid_time", "expver"}
    np.testing.assert_allclose(ds.column("t2m")[..., 0], data.t2m, atol=1e-4)
    assert (ds[4]["valid_time"], ds[4]["expver"]) == (HOURS[4], "0005")


def test_final_and_preliminary_steps_are_one_series(tmp_path):
    data = era5_of_today().t2m.drop_vars("expver")
    is_final = data.valid_time < np.datetime64(HOURS[3])
    xarray.concat([data.where(is_final), data.where(~is_final)], "expver").to_netcdf(tmp_path / "a.nc")
    np.testing.assert_array_equal(converted(tmp_path / "a.nc", tmp_path / "out").column("t2m"), data)


def test_a_single_map_is_one_sample(tmp_path):
    data = era5_of_today().isel(valid_time=2)
    data.to_netcdf(tmp_path / "a.nc")
    (sample,) = converted(tmp_path / "a.nc", tmp_path / "out")
    np.testing.assert_array_equal(sample["t2m"], data.t2m)
    assert sample["valid_time"] == HOURS[2]


def test_groups_are_splits_and_flags_name_the_classes(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        for split in ("train", "test"):
            group = file.createGroup(split)
            group.createDimension("sample", 3)
            group.createVariable("x", "f4", "sample")[:2] = [1, 2]
            label = group.createVariable("label", "i1", "sample")
            label[:], label.flag_values, label.flag_meanings = [1, 0, 1], [0, 1], "sea land"
    shardkit.convert(tmp_path / "a.nc", tmp_path / "out", workers=1, progress=False)
    ds = shardkit.open(tmp_path / "out/test")
    assert (ds.classes, ds.column("label").tolist()) == (["sea", "land"], [1, 0, 1])
    np.testing.assert_array_equal(ds.column("x"), [1, 2, np.nan])


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_a_cut_file_is_refused(tmp_path, form):
    packed(path := tmp_path / "a.nc", form)
    path.write_bytes(path.read_bytes()[:-150])
    with pytest.raises(DataError, match=r"a\.nc: cannot read it"):
        converted(path, tmp_path / "out")


def test_stores_without_dimension_names_are_read_by_row(tmp_path):
    for number in range(2):
        zarr.save(tmp_path / f"in/{number}.zarr", x=np.arange(6).reshape(3, 2) + 6 * number, label=np.arange(3))
    ds = converted(tmp_path / "in", tmp_path / "out")
    assert ds.column("x").ravel().tolist() == list(range(12))
    assert (ds.names[3], ds[4]["label"]) == ("1.zarr:0", 1)


def test_plain_hdf5_keeps_its_numbers_and_says_how_to_unpack_them(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(4, dtype=np.int16).reshape(2, 2)
        file["x"].attrs["scale_factor"] = 0.5
    result = shardkit.convert(tmp_path / "a.h5", tmp_path / "out", workers=1, progress=False)
    assert shardkit.open(tmp_path / "out")[1]["x"].tolist() == [2, 3]
    assert "the suffix .nc" in result.notices[0]
    renamed = (tmp_path / "a.h5").rename(tmp_path / "a.nc")
    assert converted(renamed, tmp_path / "unpacked")[1]["x"].tolist() == [1, 1.5]


def test_the_scale_of_another_axis_is_no_field(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["step"], file["column"] = np.eye(3), np.arange(3), np.arange(3)
        for axis, name in enumerate(["step", "column"]):
            file[name].make_scale()
            file["x"].dims[axis].attach_scale(file[name])
    assert set(converted(tmp_path / "a.h5", tmp_path / "out").fields) == {"x", "step"}


def test_a_whole_file_is_one_sample(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["image"], file["age"], file["group/site"] = np.eye(3), 7, "north"
    sample = hdf5.load_file(str(tmp_path / "a.h5"), SourceOptions())
    assert (sample["image"].tolist(), sample["age"], sample["group/site"]) == (np.eye(3).tolist(), 7, "north")
    truth = packed(tmp_path / "b.h5")
    np.testing.assert_allclose(hdf5.load_file(str(tmp_path / "b.h5"), SourceOptions())["t2m"], truth)


def test_stores_of_other_variables_for_the_same_steps_are_united(tmp_path):
    for name in ("t2m", "tp"):
        for part, steps in enumerate((slice(3), slice(3, 5))):
            data = era5_of_today(name).isel(valid_time=steps) + len(name)
            data.to_zarr(tmp_path / f"in/{name}_{part}.zarr", zarr_format=2)
    ds = converted(tmp_path / "in", tmp_path / "out")
    assert ds.column("valid_time").tolist() == HOURS
    np.testing.assert_allclose(ds.column("t2m"), ds.column("tp") + 1, rtol=1e-6)
    era5_of_today("u10").isel(valid_time=slice(1, 4)).to_zarr(tmp_path / "in/u10.zarr", zarr_format=2)
    with pytest.raises(DataError, match=r"u10\.zarr: it holds"):
        converted(tmp_path / "in", tmp_path / "other")


def test_labelled_series_are_samples_of_their_own(tmp_path):
    xarray.Dataset({"x": (("run", "time"), np.zeros((2, 7))), "label": ("run", [1, 0])}).to_netcdf(tmp_path / "a.nc")
    ds = converted(tmp_path / "a.nc", tmp_path / "out")
    assert (ds.column("x").shape, ds.column("label").tolist()) == ((2, 7), [1, 0])


def test_the_two_files_of_an_era5_download_are_united(tmp_path):
    with zipfile.ZipFile(tmp_path / "era5.zip", "w") as archive:
        for name, steps in (("t2m", "instant"), ("tp", "accum")):
            era5_of_today(name).to_netcdf(path := tmp_path / f"data_stream-oper_stepType-{steps}.nc")
            archive.write(path, path.name)
    ds = converted(tmp_path / "era5.zip", tmp_path / "out")
    assert (len(ds), set(ds.fields)) == (5, {"t2m", "tp", "valid_time", "expver"})


@pytest.mark.parametrize(
    "change", [lambda part: part.transpose("time", "lon", "lat"), lambda part: part.isel(lat=[1, 0])]
)
def test_files_whose_maps_lie_differently_are_refused(tmp_path, change):
    part = xarray.Dataset(
        {"sst": (("time", "lat", "lon"), np.arange(4.0).reshape(1, 2, 2))}, {"lat": [1, 2], "lon": [3, 4]}
    )
    part.to_netcdf(tmp_path / "1.nc")
    change(part).to_netcdf(tmp_path / "2.nc")
    with pytest.raises(DataError, match=r"2\.nc: its sst runs along"):
        listed(tmp_path)
    change(part).transpose("time", "lat", "lon").sortby("lat").to_netcdf(tmp_path / "2.nc")
    assert [each.tolist() for each in values(listed(tmp_path), "sst")] == [[[0, 1], [2, 3]]] * 2


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("axes", "lat", "told"), [("lat lon", [1, 2], ""), ("lon lat", [1, 2], "lon, lat"), ("lat lon", [2, 1], "falling")]
)
def test_joined_maps_that_lie_differently_get_a_notice(tmp_path, count, axes, lat, told):
    part = xarray.Dataset({"sst": (("time", "lat", "lon"), np.ones((1, 2, 2)))}, {"lat": [1, 2], "lon": [3, 4]})
    for name, each in {"a": part, "b": part.transpose("time", *axes.split()).sel(lat=lat)}.items():
        (tmp_path / name).mkdir()
        for number in range(count):
            each.to_netcdf(tmp_path / name / f"{number}.nc")
    notices = listed({"a": tmp_path / "a", "b": tmp_path / "b"}, rows=True).notices
    assert [f"b runs along {told}" in text for text in notices] == [True] * bool(told)


@pytest.mark.parametrize("form", ["files", "folders", "groups"])
@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [0, 1, 2, 4, 3]])
def test_fields_that_are_paired_across_times_get_a_notice(tmp_path, form, order):
    parts = {"a": era5_of_today("t2m"), "b": era5_of_today("tp").isel(valid_time=order)}
    source, options = {}, {}
    for cut, (name, part) in enumerate(parts.items(), 2):
        source[name] = tmp_path / name
        if form == "files":
            part.to_netcdf(source[name])
        elif form == "folders":
            source[name].mkdir()
            part.isel(valid_time=slice(cut)).to_netcdf(source[name] / "1.nc")
            part.isel(valid_time=slice(cut, None)).to_netcdf(source[name] / "2.nc")
        else:
            part.to_netcdf(tmp_path / "both.nc", "w" if name == "a" else "a", group=name)
    if form == "groups":
        source, options = tmp_path / "both.nc", {"fields": "x=a/t2m,y=b/tp"}
    notices = [text for text in listed(source, **options).notices if "paired by row" in text]
    assert len(notices) == (order != sorted(order))
    assert all(f"at {HOURS[3]} goes with" in text and f"at {HOURS[4]} (2 such rows)" in text for text in notices)


@pytest.mark.parametrize("name", ["a.nc", "a.h5"])
def test_per_file_tells_of_coordinates_and_attributes(tmp_path, name):
    part = xarray.Dataset({"sst": (("time", "x"), np.ones((1, 2)))}, {"time": [7]}, {"storm": "Ida"})
    part.to_netcdf(tmp_path / name)
    (notice,) = listed(tmp_path, per_file=True).notices
    assert "left out of every file: time, storm." in notice
