"""Sliding-window inference, against MONAI's on the whole array."""

import copy
import tracemalloc
import warnings

import numpy as np
import pytest
import zarr
from support import GPU, assert_same, chunk_files, cli_json, lines, noise, read, run, write
from support.commands import invoke

import tilewright as tw
from tilewright.storage.stores.store import Version
from tilewright.tasks.analysis.infer.network import Network
from tilewright.tasks.compute.prediction_cache import PredictionCache

torch = pytest.importorskip("torch")
if GPU and not torch.cuda.is_available():
    pytest.skip("this PyTorch has no CUDA", allow_module_level=True)
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:Converting a tensor")
# Of the result's range. A GPU convolves in TF32.
TOLERANCE = 3e-3 if GPU else 1e-5


def network(axes=3, takes=1, makes=2, seed=0):
    """Its result depends on where a window lies, through the padding and the norm."""
    torch.manual_seed(seed)
    convolution = getattr(torch.nn, f"Conv{axes}d")
    layers = convolution(takes, 4, 3, padding=1), torch.nn.GroupNorm(1, 4), torch.nn.Dropout(), torch.nn.Tanh()
    return torch.nn.Sequential(*layers, convolution(4, makes, 3, padding=1))


def monai(model, data, window, overlap=0.25, blend="gaussian"):
    """Channels first, in and out."""
    inferers = pytest.importorskip("monai.inferers")
    batch, mode = torch.from_numpy(data.astype("f4"))[None], blend.replace("flat", "constant")
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return inferers.sliding_window_inference(batch, window, 8, model.eval(), overlap, mode)[0].numpy()


def assert_close(actual, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.ptp(expected), strict=True)


@pytest.mark.parametrize("blend", ["gaussian", "flat"])
def test_an_identity_model_gives_the_input(blend, source, output):
    write(source, data := noise((8, 8, 3), "float32"), 3)
    run(source, output, tw.ops.infer(torch.nn.Identity(), window=(4, 4, 1), overlap=0.25, blend=blend))
    np.testing.assert_allclose(read(output), data, rtol=1e-6, strict=True)


@pytest.mark.parametrize("seed", range(24))
def test_any_grid_of_windows_agrees_with_monai(seed, source, output):
    random = np.random.default_rng(seed)
    axes, (takes, makes) = int(random.integers(1, 4)), random.integers(1, 4, 2).tolist()
    shape, window = (tuple(random.integers(2, most, axes).tolist()) for most in ((90, 30, 14)[axes - 1], 10))
    overlap, blend = float(random.choice([0, 0.25, 0.5, 0.7])), str(random.choice(["gaussian", "flat"]))
    model, data = network(axes, takes, makes, seed), noise((takes, *shape), "int16", seed)
    write(source, data, tuple(random.integers(2, 8, axes + 1).tolist()), dimension_names="czyx"[: axes + 1])
    step = tw.ops.infer(model, window=window, overlap=overlap, blend=blend, batch=int(random.integers(1, 9)))
    run(source, output, step)
    assert model.training  # The caller's is left as it was.
    assert_close(read(output), monai(model, data, window, overlap, blend))


def test_a_hundred_classes_are_blended_and_then_chosen_among_in_32_mb(source, output):
    write(source, data := noise((64, 64, 64), "float32") / 100, 32)
    torch.manual_seed(0)
    model = torch.nn.Conv3d(1, 100, 3, padding=1)
    step = tw.ops.infer(model, window=16, overlap=0.5, activation="argmax")
    run(source, output, step, dry_run=True)  # Imports count too.
    tracemalloc.start()
    run(source, output, step, memory="32MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    classes, scores = read(output), monai(model, data[None], 16, 0.5)
    assert (classes.dtype, classes.shape) == (np.uint8, data.shape)
    assert_close(np.take_along_axis(scores, classes[None], 0)[0], scores.max(axis=0))
    assert (classes == scores.argmax(axis=0)).mean() > 0.99
    assert GPU or peak < 32e6  # There --memory is a hard limit, which the run would have met.


@pytest.mark.parametrize("classes", [2, 5, 300])
def test_argmax_takes_ties_and_nan_as_numpy_does(classes, source, output):
    scores = np.random.default_rng(0).choice(np.float32([-np.inf, -1, 0, 1, np.inf]), (classes, 12, 12))
    scores[classes // 2 :, :3] = np.nan
    scores[:-1, -2:] = -np.inf
    write(source, scores, (classes, 4, 4), dimension_names="cyx")
    run(source, output, tw.ops.infer(torch.nn.Identity(), window=4, overlap=0, blend="flat", activation="argmax"))
    assert_same(read(output), scores.argmax(axis=0).astype("u1" if classes < 256 else "u2"))


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_activations_follow_the_blending(activation, source, output):
    write(source, data := noise((20, 17), "uint8"), 6)
    run(source, output, tw.ops.infer(model := network(2, makes=3), window=8, activation=activation), chunks=(1, 5, 5))
    scores = torch.from_numpy(monai(model, data[None], 8))
    assert_close(read(output), (scores.softmax(0) if activation == "softmax" else scores.sigmoid()).numpy())
    assert zarr.open_array(output).metadata.dimension_names == ("c", None, None)


def test_a_flat_model_takes_each_frame_with_its_colours(source, output):
    write(source, data := noise((3, 12, 14, 3), "uint8"), (2, 5, 5, 1), dimension_names=["t", "y", "x", "rgb"])
    run(source, output, tw.ops.infer(model := network(2, 3, 2), window=8))
    expected = np.stack([monai(model, frame.transpose(2, 0, 1), 8) for frame in data])
    assert_close(read(output), expected.transpose(0, 2, 3, 1))


def test_it_sits_in_a_chain_and_follows_an_edit(source, output, fresh):
    array = write(source, noise((40, 40)), 4)
    steps = tw.ops.median(size=3), tw.ops.infer(network(2), window=8), tw.ops.maximum(size=3, mode="wrap")
    run(source, output, *steps)
    array[:2, :2] = 0
    assert 0 < run(source, output, *steps).objects.computed <= 25
    for step in steps:
        run(source, source := fresh(), step)
    assert_close(read(output), read(source))


class Logged(torch.nn.Module):
    def __init__(self, log, room=1000):
        super().__init__()
        self.log, self.room = str(log), room

    def forward(self, batch):
        with open(self.log, "a") as file:
            print(len(batch), file=file)
        batch -= batch.amin(dim=(2, 3), keepdim=True)  # In place, as some models do.
        batch += 1
        if len(batch) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        batch[..., 0, 0] *= 2
        return batch


def test_each_window_is_predicted_once_and_tiles_change_no_bit(source, fresh, tmp_path):
    write(source, noise((36, 36)), 3)
    outputs = []
    for tile in (3, 9, 36):
        (log := tmp_path / "log").write_text("")
        outputs.append(fresh())
        run(source, outputs[-1], tw.ops.infer(Logged(log), window=8, overlap=0.5, channels=1), tile=tile)
        assert sum(map(int, lines(log))) == 8 * 8
        assert_same(read(outputs[-1]), read(outputs[0]))


def test_a_prediction_from_an_older_source_is_not_reused():
    cache, value = PredictionCache(100), np.zeros(5)
    cache.begin({"a": Version(1, 1), "b": Version(1, 1)})
    cache.put("window", value)
    cache.begin({"b": Version(1, 1), "c": Version(1, 1)})
    assert cache.get("window") is value
    cache.begin({"b": Version(1, 2)})
    assert cache.get("window") is None


def test_the_batch_shrinks_when_memory_runs_out(source, output, fresh, tmp_path):
    write(source, data := noise((36, 36)), 36)
    run(source, output, tw.ops.infer(Logged(log := tmp_path / "log", room=3), window=8, batch=16, channels=1))
    assert list(map(int, lines(log)))[:5] == [16, 8, 4, 2, 2]
    assert_close(read(output), monai(Logged(log), data[None], 8)[0])
    with pytest.raises(tw.FailedError, match="no room for its smallest batch"):
        run(source, fresh(), tw.ops.infer(Logged(log, room=0), window=8, channels=1))


class ReusesBuffer(torch.nn.Module):
    """Takes two windows at most, and answers in the same buffer each time."""

    def __init__(self):
        super().__init__()
        self.register_buffer("answer", torch.zeros(2, 1, 8, 8))

    def forward(self, batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self.answer[: len(batch)].copy_(batch)


@pytest.mark.parametrize("batch", [2, 7])
def test_a_model_may_reuse_its_buffer(batch, source, output):
    write(source, data := noise((36, 36), "float32"), 18)
    run(source, output, tw.ops.infer(ReusesBuffer(), window=8, batch=batch))
    assert_close(read(output), data, tolerance=1e-6)


def exported(model, batch=None):
    dynamic = None if batch else ({0: torch.export.Dim("batch", max=5)},)
    return torch.export.export(model.eval(), (torch.zeros(batch or 2, 1, 8, 8),), dynamic_shapes=dynamic)


FORMS = {
    "scripted": lambda model: torch.jit.script(model),
    "traced": lambda model: torch.jit.trace(model.eval(), torch.zeros(1, 1, 8, 8)),
    "exported": exported,
    "exported for 3": lambda model: exported(model, 3),
}


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_model_runs_resumes_and_is_told_from_other_weights(form, saved, source, output, tmp_path):
    def step(seed):
        model, path = FORMS[form](network(2, seed=seed)), tmp_path / f"{seed}.pt2"
        if saved and not path.exists():
            (torch.export if "exported" in form else torch.jit).save(model, path)
        return tw.ops.infer(path if saved else model, window=8)

    write(source, data := noise((20, 30)), 20)
    run(source, output, step(0))
    assert_close(read(output), monai(network(2), data[None], 8))
    assert run(source, output, step(0)).objects.computed == 0
    with pytest.raises(tw.RefusedError, match=r"infer \(step 1\).*model"):
        run(source, output, step(1))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("form", ["exported", "traced", "scripted"])
@pytest.mark.parametrize(
    ("layer", "has_modes"),
    [
        (torch.nn.Dropout(), True),
        (torch.nn.BatchNorm2d(1), True),
        (torch.nn.InstanceNorm2d(1, track_running_stats=True), True),
        (torch.nn.InstanceNorm2d(1), False),
        (torch.nn.Dropout(0.0), False),
    ],
)
def test_a_model_that_is_fixed_in_training_mode_is_refused(layer, has_modes, form, training, source, output):
    write(source, data := noise((8, 8), "float32"), 8)
    module, sample = torch.nn.Sequential(copy.deepcopy(layer)).train(training), (torch.rand(1, 1, 8, 8),)
    if form == "exported":
        model = torch.export.export(module, sample)
    else:
        model = torch.jit.script(module) if form == "scripted" else torch.jit.trace(module, sample, check_trace=False)
    if training and has_modes and form != "scripted":
        with pytest.raises(tw.RefusedError, match=r"saved in training mode.*\.eval\(\)"):
            run(source, output, tw.ops.infer(model, window=8))
    else:
        run(source, output, tw.ops.infer(model, window=8))
        assert_close(read(output), monai(module, data[None], 8)[0])


def test_a_module_is_told_from_other_weights(source, output):
    write(source, noise((8, 8)), 8)
    run(source, output, tw.ops.infer(network(2), window=8))
    assert run(source, output, tw.ops.infer(network(2), window=8, batch=1)).objects.computed == 0
    with pytest.raises(tw.RefusedError, match=r"code or weights of .* changed.*--accept new-code"):
        run(source, output, tw.ops.infer(network(2, seed=1), window=8))


def test_many_arrays_share_one_load_of_the_model(tmp_path, monkeypatch):
    loads, load = [], Network.load
    monkeypatch.setattr(Network, "load", lambda network, device: loads.append(device) or load(network, device))
    sources = [tmp_path / f"{name}.zarr" for name in "abc"]
    for source in sources:
        write(source, noise((16, 16)), 8)
    run(sources, tmp_path / "out/{name}.zarr", tw.ops.infer(network(2), window=8, channels=2))
    assert len(loads) == 1


def test_half_precision(source, output):
    write(source, data := noise((20, 20), "uint8"), 8)
    run(source, output, tw.ops.infer(model := network(2), window=8, half=True))
    assert_close(read(output), expected := monai(model, data[None], 8), tolerance=1e-2)
    assert np.abs(read(output) - expected).max() > 1e-5


def test_missing_elements_stay_missing_and_corrupt_no_window(source, output):
    data = noise((16, 16), "float32")
    data[3, 4] = np.nan
    write(source, data, 8, fill_value=np.nan)
    run(source, output, tw.ops.infer(model := network(2), window=8))
    expected = monai(model, np.nan_to_num(data)[None], 8)
    result = read(output)
    assert np.isnan(result).sum() == np.isnan(result[:, 3, 4]).sum() == 2
    assert_close(np.where(np.isnan(result), expected, result), expected)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (network(3), {"window": 4}, r"fails on a batch of 1,1,4,4: RuntimeError.*Check window"),
        (lambda batch: batch[:, 0], {"window": 4}, "turns 1,1,4,4 into 1,4,4"),
        (lambda batch: (batch, batch), {"window": 4}, "has 2 outputs. Choose one of 0, 1"),
        (torch.nn.Identity(), {"window": (2, 2, 2)}, "window has 3 values"),
        (torch.nn.Identity(), {"window": 4, "overlap": 2}, "overlap is a fraction"),
        (torch.nn.Identity(), {"window": 4, "activation": "argmax"}, "needs several channels"),
        (torch.nn.Identity(), {"window": 4, "blend": "gausian"}, "Did you mean"),
        ("absent.pt", {"window": 4}, "cannot read .*absent.pt"),
        (7, {"window": 4}, "model must be a file"),
    ],
)
def test_refusals(model, options, message, source, output):
    write(source, noise((8, 8)), 4)
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, tw.ops.infer(model, **options))
    assert not output.exists()


@pytest.mark.ray
def test_the_command_through_ray(source, output, tmp_path):
    write(source, data := noise((12, 20, 20)), 8)
    torch.save((model := network()).state_dict(), file := tmp_path / "model.pt")
    words = "run", source, output, "infer", f"model={file}", "window=8,12,12", "overlap=0.5"
    assert "Weights alone" in invoke(*words, status=2).stderr
    torch.jit.script(model).save(file)
    assert cli_json(*words, "--workers", 2)["state"] == "complete"
    assert_close(read(output), monai(model, data[None], (8, 12, 12), 0.5))


@pytest.mark.gpu
def test_the_model_runs_on_the_workers_stream(source, output):
    def model(batch):
        import cupy

        assert batch.is_cuda
        assert torch.cuda.current_stream().cuda_stream == cupy.cuda.get_current_stream().ptr != 0
        torch.cuda._sleep(20_000_000)  # On another stream, its result would be read too early.
        return batch + 1

    write(source, data := noise((64, 64)), 16)
    run(source, output, tw.ops.infer(model, window=16, overlap=0, blend="flat", channels=1))
    assert_same(read(output), data.astype("f4") + 1)


@pytest.mark.gpu
def test_a_tile_is_queued_behind_the_last_and_stored_only_once_it_is_done(source, output, tmp_path):
    log, events = tmp_path / "log", []

    def model(batch):
        with open(log, "a") as file:
            print(sum(not event.query() for event in events), file=file)
        torch.cuda._sleep(100_000_000)
        events.append(torch.cuda.current_stream().record_event())
        return batch * 2

    data = noise((64, 64))
    data[16:48, 16:32] = 0
    write(source, data, 16)
    run(source, output, tw.ops.infer(model, window=16, overlap=0, blend="flat", channels=1), tile=16)
    assert max(map(int, lines(log))) == 1
    assert_same(read(output), data.astype("f4") * 2)
    assert len(chunk_files(output)) == 14


def test_a_failed_tile_does_not_lose_the_one_before_it(source, output):
    def model(batch):
        if (batch == 7).all():
            raise ValueError("unlucky")
        return batch

    write(source, data := np.arange(1, 17, dtype="f4").repeat(8), 8)
    with pytest.raises(tw.FailedError, match="unlucky"):
        run(source, output, tw.ops.infer(model, window=8, overlap=0, blend="flat"), tile=8)
    assert_same(read(output), np.where(data == 7, np.float32(np.nan), data))
