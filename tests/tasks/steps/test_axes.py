"""Which axes are space, and values that are given by the names of axes."""

import json
import pickle

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import assert_same, noise, read, run, write
from support.commands import invoke

import tilewright as tw
from tilewright.cluster.submit.step_transport import to_portable
from tilewright.core.errors import MissingAxisError
from tilewright.storage.formats.reading import Reading
from tilewright.storage.locations import store_at
from tilewright.tasks.planning.inputs.sources import open_array
from tilewright.tasks.steps.builtin import BUILTINS

ops = tw.ops
NAMES = ("time", "level", "lat", "lon")
DATA = noise((3, 4, 10, 12), "float32")
NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}


@pytest.fixture
def weather(source):
    write(source, DATA, (1, 2, 5, 4), dimension_names=NAMES)
    return source


def variable(path, names, attributes=None, **coordinates):
    """A dataset's variable. Each coordinate is given by its attributes, or by its dimensions and those."""
    zarr.create_group(path)
    for name, stated in coordinates.items():
        dimensions, stated = stated if isinstance(stated, tuple) else ([name], stated)
        write(path / name, np.zeros((2,) * len(dimensions)), 2, dimension_names=dimensions, attributes=stated)
    write(path / "v", np.zeros((2,) * len(names)), 2, dimension_names=names, attributes=attributes)
    return path / "v"


def space(path, **reading):
    array = open_array(path, store_at("unused.zarr"), reading=Reading(**reading)).description
    return " ".join(name for name, spatial in zip(array.axes, array.spatial, strict=True) if spatial)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("time level lat lon", "lat lon"),
        ("member Latitude Longitude", "Latitude Longitude"),
        ("t position c z y x", "z y x"),
        ("lev rlat rlon", "rlat rlon"),
        ("deptht nav_lat nav_lon", "nav_lat nav_lon"),
        ("Time bottom_top south_north west_east_stag", "south_north west_east_stag"),
        ("s_rho eta_rho xi_rho", "eta_rho xi_rho"),
        ("st_ocean yt_ocean xt_ocean", "yt_ocean xt_ocean"),
        ("z_t nlat nlon", "nlat nlon"),
        ("z lat lon", "z lat lon"),
        ("year northing easting", "northing easting"),
        ("scene plane row col", "plane row col"),
        ("row column y x", "y x"),
        ("tile_y tile_x y x", "y x"),
        ("lev j i", "j i"),
        ("run k j i", "k j i"),
        ("sample depth height width", "depth height width"),
        ("height lat lon", "lat lon"),
        ("time level lat", "level lat"),
        ("dim_0 dim_1 dim_2", "dim_0 dim_1 dim_2"),
        ("time phony_dim_1 phony_dim_2", "phony_dim_1 phony_dim_2"),
        ("time band", "time band"),
    ],
)
def test_space_by_names(source, names, expected):
    write(source, np.zeros((2,) * len(names.split())), 2, dimension_names=names.split())
    assert space(source) == expected


@pytest.mark.parametrize(
    ("coordinates", "expected"),
    [
        ({"a": {}, "b": NORTH, "d": EAST}, "b d"),
        ({"a": {}, "b": {"axis": "Y"}, "d": {"standard_name": "projection_x_coordinate"}}, "b d"),
        ({"a": {"axis": "Z", "units": "um"}, "b": {"axis": "Y"}, "d": {"axis": "X"}}, "a b d"),
        ({"a": {"axis": "Z", "units": "m"}, "lat": {}, "lon": {}}, "lat lon"),
        ({"a": {"axis": "Z", "units": "hPa"}, "y": {}, "x": {}}, "y x"),
        ({"a": {"axis": "Z", "units": "m", "positive": "up"}, "y": {}, "x": {}}, "y x"),
        ({"level": {"axis": "Z"}, "y": {}, "x": {}}, "y x"),
        ({"z": {"axis": "Z", "units": "m", "positive": "down"}, "y": {}, "x": {}}, "y x"),
        ({"z": {"axis": "Z", "units": "m", "positive": "up"}, "y": {}, "x": {}}, "z y x"),
        ({"a": {"units": "days since 2000-01-01"}, "b": {}, "d": {}}, "b d"),
        ({"a": {"axis": "T"}, "station": {}}, "station"),
    ],
)
def test_space_by_coordinates(source, coordinates, expected):
    path = variable(source, list(coordinates), **coordinates)
    assert space(path) == expected
    assert space(path, format_1=True) == " ".join(coordinates)


def test_a_curvilinear_grid_spans_space(source):
    coordinates = {"p": (["b", "d"], NORTH), "q": (["b", "d"], EAST)}
    assert space(variable(source, ["a", "b", "d"], {"coordinates": "p q"}, **coordinates)) == "b d"


def test_an_ome_type_outranks_a_name(source):
    axes = [{"name": "z", "type": "angle"}, {"name": "u", "type": "space"}, {"name": "v", "type": "space"}]
    zarr.create_group(source, attributes={"ome": {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}]}})
    write(source / "0", np.zeros((2, 2, 2)), 2)
    assert (space(source / "0"), space(source / "0", format_1=True)) == ("u v", "z u v")


def test_steps_leave_levels_apart(weather, fresh):
    run(weather, blurred := fresh(), ops.gaussian(sigma=1))
    np.testing.assert_allclose(read(blurred), ndimage.gaussian_filter(DATA, (0, 0, 1, 1)), atol=1e-3)
    run(weather, labels := fresh(), ops.threshold(level=-1e6), ops.label())
    assert read(labels).max() == 3 * 4
    run(weather, small := fresh(), ops.downsample(factor=2))
    assert read(small).shape == (3, 4, 5, 6)


def test_a_pyramid_keeps_every_level(weather, output):
    run(weather, output, ops.copy(), pyramid=1)
    assert read(output / "1").shape == (3, 4, 5, 6)


@tw.task(halo=0, add_axes={0: ("feature", 2)})
def features(tile):
    return np.stack([tile, -tile])


@pytest.mark.parametrize("names", [("y", "x"), ("a", "b")])
def test_a_new_axis_is_the_same_in_a_chain_and_in_a_second_job(source, fresh, names):
    write(source, DATA[0, 0], 4, dimension_names=names)
    run(source, chained := fresh(), features, ops.uniform(size=3), device="cpu")
    run(source, first := fresh(), features, device="cpu")
    run(first, second := fresh(), ops.uniform(size=3), device="cpu")
    assert_same(read(chained), read(second))


@pytest.mark.parametrize(
    "spellings",
    [
        ["gaussian sigma=0,0,2,1", "gaussian sigma=2,1", "gaussian sigma=lon:1,lat:2"],
        ["gaussian sigma=1 order=0,0,0,1", "gaussian sigma=1 order=lon:1"],
        ["median size=3,1,1,1", "median size=time:3"],
        ["downsample factor=1,2,1,3", "downsample factor=level:2,lon:3"],
        ["copy --chunks 3,2,2,4", "copy --chunks time:-1,lat:2", "copy --chunks -1,2,2,4"],
        ["copy --chunks 1,2,3,12", "copy --chunks 3,-1", "copy --chunks lat=3,lon=12"],
        ["copy --chunks lat:3 --shards 1,2,12,4", "copy --chunks lat:3 --shards lat:-1"],
        ["copy --region :,:,5:,:4", "copy --region lon=:4,lat=-5:"],
        ["copy --region 1:2,2:", "copy --region time=1:2,level=2:"],
    ],
    ids=lambda spellings: spellings[-1],
)
def test_spellings_of_one_job_resume_each_other(weather, output, spellings):
    for words in spellings:  # Another job would be refused.
        invoke("run", weather, output, *words.split(), "--inline")
    invoke("run", weather, output, *spellings[0].split()[: 2 if "=" in spellings[0] else 1], "--chunks", 1, status=2)


def test_dicts_give_scipys_values_and_travel(weather, output):
    sent = to_portable([ops.gaussian(sigma={"level": 1, "lon": 2})], ())
    (step,) = (each.to_step() for each in pickle.loads(pickle.dumps(sent)))
    run(weather, output, step, chunks={"time": -1}, region={"lat": slice(5, None)}, tile={"lon": -1})
    expected = ndimage.gaussian_filter(DATA, (0, 1, 0, 2))
    expected[:, :, :5] = np.nan
    np.testing.assert_allclose(read(output), expected, atol=1e-3)
    assert zarr.open_array(output).chunks == (3, 2, 5, 4)


def test_a_tasks_halo_and_scale_by_name(weather, fresh):
    def widen(tile):
        return ndimage.maximum_filter(tile, (3, 1, 1, 1)).repeat(2, axis=3)

    output = fresh()
    for halo, scale in [({"time": 1}, {"lon": 2}), ((1, 0, 0, 0), (1, 2))]:
        run(weather, output, tw.task(halo=halo, scale=scale)(widen), device="cpu", tile=(1, 2, 5, 4))
    assert_same(read(output), widen(DATA))


def test_one_halo_is_for_every_axis(weather, output):
    def spread(tile):
        return ndimage.maximum_filter(tile, 3)

    run(weather, output, tw.task(halo=1)(spread), device="cpu", tile=(1, 2, 5, 4))
    assert_same(read(output), spread(DATA))


def test_a_tile_by_name_is_that_of_a_task_without_a_halo(weather, output):
    step = tw.task(halo=None)(lambda tile: np.full_like(tile, tile.max()))
    for tile in ({"lat": -1, "lon": -1}, (10, 12), (1, 2, 10, 12)):
        run(weather, output, step, device="cpu", tile=tile)
    expected = DATA.reshape(3, 2, -1).max(axis=2).repeat(2, axis=1)
    assert_same(read(output), np.broadcast_to(expected[..., None, None], DATA.shape))


def test_a_tasks_parameter_takes_a_dict():
    @tw.task(halo=0)
    def weigh(tile, by: dict[str, float]):
        return tile

    assert weigh.parse({"by": "y:2,x:3"}).values == {"by": {"y": 2.0, "x": 3.0}}
    with pytest.raises(tw.RefusedError, match="NAME:VALUE"):
        weigh.parse({"by": "y:2,y:3"})


def test_a_window_by_name(weather, output):
    torch = pytest.importorskip("torch")
    model = torch.nn.ReLU().eval()
    for window, overlap in [({"lon": 4, "lat": 5}, {"lon": 0.5}), ((5, 4), (0, 0.5))]:
        run(weather, output, ops.infer(model, window=window, overlap=overlap))
    np.testing.assert_allclose(read(output), DATA.clip(0), atol=1e-3)
    with pytest.raises(tw.RefusedError, match="time, which the window does not span"):
        run(weather, output, ops.infer(model, window=4, overlap={"time": 0.5}))


def test_export_takes_a_region_by_name(weather, tmp_path):
    tifffile = pytest.importorskip("tifffile")
    pytest.importorskip("imagecodecs")
    invoke("export", weather, tmp_path / "box.ome.tif", "--region", "lon=2:9,time=1:2")
    assert_same(tifffile.imread(tmp_path / "box.ome.tif"), DATA[1, :, :, 2:9])


@pytest.mark.parametrize(
    "words",
    [
        "gaussian sigma=z:1",
        "gaussian sigma=lat:1,lat:2",
        "gaussian sigma=1,2,3",
        "downsample factor=Lat:2",
        "copy --chunks z:1",
        "copy --chunks lat:1,lat:2",
        "copy --shards z:1",
        "copy --tile z:1",
        "copy --region z=1:2",
        "copy --region lat=1:2,lat=3:4",
    ],
)
def test_a_wrong_name_is_refused_with_the_arrays_names(weather, output, words):
    done = invoke("run", weather, output, *words.split(), "--json", status=2)
    assert "time, level, lat, lon" in json.dumps(json.loads(done.stdout))
    assert not output.exists()


@pytest.mark.parametrize(
    "words",
    [
        "gaussian sigma=lat:1,2",
        "gaussian sigma=lat:-1",
        "median size=lat:1.5",
        "copy --chunks lat:0",
        "copy --chunks lat:-2",
        "copy --chunks lat:2,4",
        "copy --region lat=30",
        "copy --region lat=1:8:2",
        "copy --region 0:1,lat=1:2",
        "copy --region lat=20:30",
    ],
)
def test_a_wrong_value_by_name_is_refused(weather, output, words):
    invoke("run", weather, output, *words.split(), status=2)


def test_only_a_step_misses_an_axis(weather, output):
    drops = tw.task(halo=0, drop_axes="z")(lambda tile: tile)
    for step in (BUILTINS["median"].parse({"size": "z:3"}), drops, ops.gaussian(sigma=(1,) * 5)):
        with pytest.raises(MissingAxisError):
            run(weather, output, step)
    with pytest.raises(tw.RefusedError) as refusal:
        run(weather, output, ops.copy(), chunks={"z": 1})
    assert not isinstance(refusal.value, MissingAxisError)
