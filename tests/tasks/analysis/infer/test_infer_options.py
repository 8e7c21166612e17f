"""Smaller outputs, heads, flips and normalisation, against NumPy and PyTorch on the whole array."""

import collections
import functools
import tracemalloc

import numpy as np
import pytest
from support import GPU, assert_same, half_done, noise, read, run, write
from support.commands import invoke

import tilewright as tw
from tilewright.tasks.analysis.infer.cropping import find_crop

torch = pytest.importorskip("torch")
if GPU and not torch.cuda.is_available():
    pytest.skip("this PyTorch has no CUDA", allow_module_level=True)
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

from support.windows import TwoHeads, ValidUNet, assert_close, mirrored, padded_network, predict, slide  # noqa: E402

nn = torch.nn


def scores(window):
    """A window's standard scores for each channel, with 0 for NaN."""
    values = np.ma.masked_invalid(window.astype("f8").reshape(len(window), -1))
    return ((values - values.mean(1)[:, None]) / values.std(1)[:, None]).filled(0).reshape(window.shape)


@pytest.mark.parametrize("seed", range(12))
def test_an_unpadded_network_gives_what_it_does_on_the_whole_mirrored_array(seed, source, output):
    random = np.random.default_rng(seed)
    axes = seed % 3 + 1
    shape, crop = random.integers(1, (50, 24, 11)[axes - 1], axes), random.integers(0, 4, axes)
    crop[-1] += 1
    torch.manual_seed(seed)
    model = getattr(nn, f"Conv{axes}d")(2, 3, tuple((2 * crop + 1).tolist()))
    write(source, data := noise((2, *shape), "int16", seed), 3, dimension_names=["c", *"zyx"[-axes:]])
    window = tuple((2 * crop + random.integers(2, 9, axes)).tolist())
    step = tw.ops.infer(model, window=window, overlap=float(random.choice([0, 0.25, 0.5])))
    run(source, output, step, tile=3 * int(random.integers(1, 4)))
    assert_close(read(output), predict(model, mirrored(data, crop)))


@pytest.mark.parametrize("norm", [nn.Identity, nn.InstanceNorm2d])
def test_a_unet_that_halves_its_window_is_found_to_crop(norm, source, output):
    write(source, data := noise((21, 30), "float32") / 100, 7)
    run(source, output, tw.ops.infer(model := ValidUNet(norm), window=16, blend="flat"))
    assert_close(read(output), slide(functools.partial(predict, model), data[None], 16, crop=4))


def test_a_cropping_model_resumes_and_follows_an_edit_in_its_margin(source, output):
    array = write(source, data := noise((32, 32), "float32"), 4)
    step = tw.ops.infer(model := nn.Conv2d(1, 1, 5), window=8, overlap=0)
    half_done(source, output, step, tile=4)
    assert run(source, output, step).objects.computed == 32
    array[12:16, 12:16] = data[12:16, 12:16] = 7
    assert run(source, output, step).objects.computed == 9
    assert_close(read(output), predict(model, mirrored(data[None], (2, 2)))[0])


@pytest.mark.parametrize(
    ("model", "window", "message"),
    [
        (nn.Conv2d(1, 1, 3, stride=2, padding=1), 16, "moves by 4 pixels, its output moves by 2, so it is strided"),
        (nn.Sequential(nn.Conv2d(1, 1, 5), nn.MaxPool2d(2)), 16, "16,16 into 6,6.*strided or resized"),
        (nn.Conv2d(1, 1, 3, stride=(1, 2), padding=(0, 1)), 16, "16,16 into 14,8.*strided or resized"),
        (nn.Upsample(scale_factor=0.75, mode="bilinear"), 32, "32,32 into 24,24.*strided or resized"),
        (nn.Upsample(size=62, mode="bilinear"), 64, "64,64 into 62,62.*strided"),
        (nn.AdaptiveAvgPool2d(1), 9, "does not show whether.*add crop=4,4"),
        (lambda batch: 0 * batch[..., ::2, ::2], 8, "does not show whether"),
        (nn.Conv2d(1, 1, 2), 8, "cannot lie in its middle"),
        (nn.Upsample(scale_factor=2), 8, "larger than its window"),
    ],
)
def test_an_output_that_is_not_shown_to_be_a_crop_is_refused(model, window, message, source, output):
    write(source, noise((8, 8)), 4)
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, tw.ops.infer(model, window=window))
    assert not output.exists()


@pytest.mark.parametrize("kind", ["strided", "nearest", "linear"])
def test_no_short_strided_or_resized_output_is_taken_for_a_crop(kind):
    torch.manual_seed(0)
    for size in (4, 5, 6, 8, 11, 16, 32):
        if kind == "strided":
            models = [nn.Conv1d(1, 1, width, stride) for width in (1, 2, 3, 4) for stride in (2, 3, 4)]
        else:
            models = [nn.Upsample(size=length, mode=kind) for length in range(size - 2, 0, -2)[:3]]
        for model in models:
            function = functools.partial(predict, model)
            with pytest.raises(tw.RefusedError, match="strided"):
                find_crop(function, (1, size), function(np.zeros((1, size))).shape[1:])


def test_a_crop_may_be_given_and_is_the_same_job_as_one_that_is_found(source, output, fresh):
    write(source, data := noise((9, 9), "float32"), 4, dimension_names="yx")
    model = nn.Conv2d(1, 1, (1, 5))
    run(source, output, tw.ops.infer(model, window=8, crop={"x": 2}, channels=1))
    assert_close(read(output), predict(model, mirrored(data[None], (0, 2)))[0])
    assert run(source, output, tw.ops.infer(model, window=8)).objects.computed == 0
    with pytest.raises(tw.FailedError, match=r"8,8 into 8,4, where 8,8 was planned.*as crop"):
        run(source, fresh(), tw.ops.infer(model, window=8, channels=1))


Pair = collections.namedtuple("Pair", ["mask", "flows"])


@pytest.mark.parametrize(
    ("model", "head"),
    [
        (lambda batch: (batch, -batch), 1),
        (lambda batch: [None, batch.mean(), -batch], -1),
        (lambda batch: {"mask": batch, "flows": -batch}, "flows"),
        (lambda batch: {1: -batch, 0: batch}, 1),
        (lambda batch: Pair(batch, -batch), "flows"),
        (lambda batch: Pair(batch, -batch), 1),
        (lambda batch: (batch, {"deep": [batch, -batch]}), "1.deep.1"),
        (lambda batch: {"out": -batch}, None),
    ],
)
def test_output_chooses_a_head(model, head, source, output):
    write(source, data := noise((8, 8)), 4)
    run(source, output, tw.ops.infer(model, window=4, overlap=0, blend="flat", output=head))
    assert_same(read(output), -data.astype("f4"))


@pytest.mark.parametrize(
    ("axes", "flips"), [([(), (1,), (2,), (1, 2)], True), ([(), (2,)], "x"), ([(), (1,)], 1), ([()], False)]
)
def test_flips_average_each_window_before_the_activation(axes, flips, source, output):
    model = ValidUNet()

    def averaged(window):
        return np.mean([np.flip(predict(model, np.flip(window, each)), each) for each in axes], axis=0)

    write(source, data := noise((2, 13, 18), "float32") / 100, 5, dimension_names="tyx")
    run(source, output, tw.ops.infer(model, window=16, blend="flat", flips=flips, activation="sigmoid"))
    logits = np.stack([slide(averaged, frame[None], 16, crop=4) for frame in data])
    assert_close(read(output), 1 / (1 + np.exp(-logits)))


@pytest.mark.parametrize("given", [(100, 50), ((1, 2, 3), (40, 50, 60)), ([1, 2, 3], 50)])
def test_given_values_normalise_each_channel_and_missing_pixels_become_zero(given, source, output):
    data = noise((12, 14, 3), "uint8").astype("f4")
    data[3, 4, 1] = np.nan
    write(source, data, 5, dimension_names=["y", "x", "rgb"], fill_value=np.nan)
    run(source, output, tw.ops.infer(model := padded_network(3), window=8, blend="flat", normalize=given))
    normalised = np.nan_to_num((data - given[0]) / given[1]).transpose(2, 0, 1)
    expected = slide(functools.partial(predict, model), normalised, 8).transpose(1, 2, 0)
    expected[3, 4] = np.nan
    assert_close(read(output), expected)


@pytest.mark.parametrize("crop", [0, 4])
def test_each_window_is_normalised_by_its_valid_pixels_at_any_tile_size(crop, source, fresh):
    data = noise((1, 40, 36), "float32")
    data[:, :17, :17], data[:, 30, 5:9], data[:, 20:, 18:] = np.nan, np.nan, 7
    write(source, data, 4, dimension_names="cyx", fill_value=np.nan)
    model = ValidUNet() if crop else padded_network()
    expected = slide(lambda window: predict(model, scores(window)), data, 16, crop=crop)
    for tile in (4, 40):
        run(source, output := fresh(), tw.ops.infer(model, window=16, blend="flat", normalize="window"), tile=tile)
        assert_close(read(output), np.where(np.isnan(data), np.float32(np.nan), expected))


def test_a_windows_scores_leave_out_its_padding_and_survive_a_large_offset(source, output):
    data = np.stack([1e12 + noise((5, 7)), np.full((5, 7), 0.1)])
    write(source, data, 3, dimension_names="cyx")
    run(source, output, tw.ops.infer(nn.Identity(), window=8, normalize="window"))
    assert_close(read(output)[:1], scores(data[:1]).astype("f4"))
    assert not read(output)[1].any()


@pytest.mark.parametrize("change", [{"output": 1}, {"flips": True}, {"normalize": "window"}, {"normalize": (0, 2)}])
def test_each_option_is_part_of_the_job(change, source, output):
    write(source, noise((8, 8)), 4)
    run(source, output, tw.ops.infer(TwoHeads(), window=4, output=0))
    with pytest.raises(tw.RefusedError, match=next(iter(change))):
        run(source, output, tw.ops.infer(TwoHeads(), window=4, **{"output": 0, **change}), accept=["new-code"])


def test_the_command_line_makes_the_same_job(source, output, tmp_path):
    write(source, noise((2, 8, 8)), 4, dimension_names="cyx")
    torch.jit.script(nn.Conv2d(2, 1, 3)).save(file := tmp_path / "model.pt")
    words = "window=6", "output=0", "flips=y,x", "normalize=[[1,2],[3,4]]", "crop=1"
    invoke("run", source, output, "infer", f"model={file}", *words, "--inline")
    step = tw.ops.infer(file, window=6, output=0, flips=True, normalize=((1, 2), (3, 4)))
    assert run(source, output, step).objects.computed == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": None}, "needs a value for window"),
        ({"output": None}, "has 2 outputs. Choose one of mask, flows, as in output=mask"),
        ({"output": None, "channels": 1}, "has 2 outputs"),
        ({"output": "flow"}, "has no output 'flow'. Choose one of mask, flows"),
        ({"output": 2}, "has no output '2'"),
        ({"flips": "c"}, "flips names c, which the window does not span"),
        ({"flips": "q"}, "the array's axes are c, y, x"),
        ({"normalize": True}, "normalize must be window, or MEAN,STD"),
        ({"normalize": "01"}, "normalize must be"),
        ({"normalize": ((1, 2, 3), (1, 2, 3))}, "with 2 of each"),
        ({"normalize": (1, 0)}, "deviations above 0"),
        ({"normalize": (np.nan, 1)}, "finite means"),
        ({"crop": 1}, "leaves 2,2 of a window of 4,4, but the model returns 4,4"),
        ({"crop": 2}, "below half its length"),
    ],
)
def test_refusals(options, message, source, output):
    write(source, noise((2, 8, 8)), 4, dimension_names="cyx")
    step = tw.ops.infer(lambda batch: {"mask": batch, "flows": batch}, **{"window": 4, "output": "mask", **options})
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, step)
    assert not output.exists()


class Wide(nn.Module):
    """It has 32 MiB of weights, of which two are one, besides tensors that are more than their bytes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Conv2d(1, 512, 1), *(nn.Conv2d(512, 512, 1) for _ in range(33)))
        self.layers[2].weight = self.layers[1].weight
        self.register_buffer("transposed", torch.rand(512, 512).T)
        self.register_buffer("narrow", torch.rand(512, 512).bfloat16())

    def forward(self, batch):
        assert self.layers[2].weight is self.layers[1].weight
        return torch.einsum("bcyx,cd->bdyx", self.layers(batch), (self.transposed + self.narrow)[:, :2])


@pytest.mark.parametrize("saved", [False, True])
def test_large_weights_arrive_intact_and_are_held_once_outside_pytorch(saved, source, output, tmp_path):
    write(source, data := noise((2, 2), "float32"), 2)
    model, file = Wide(), tmp_path / "model.pt"
    if saved:
        torch.jit.trace(model, torch.zeros(1, 1, 2, 2), check_trace=False).save(file)
    step = tw.ops.infer(file if saved else model, window=2)
    run(source, output, step, dry_run=True)  # Imports count too.
    tracemalloc.start()
    run(source, output, step)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.7 * (32 << 20)
    assert_close(read(output), predict(model, data[None]))


def test_flips_may_be_written_as_on_the_command_line(source, output):
    write(source, noise((8, 8), "float32"), 8, dimension_names=["y", "x"])
    run(source, output, tw.ops.infer(model := nn.Conv2d(1, 1, 3, padding=1), window=8, flips="y, x"))
    assert run(source, output, tw.ops.infer(model, window=8, flips=("y", "x"))).objects.computed == 0


def test_values_for_channels_that_the_array_does_not_name_ask_for_their_axis():
    with pytest.raises(tw.RefusedError, match=r"counts as one channel.*channel_axis"):
        tw.preview(noise((2, 8, 8)), tw.ops.infer(nn.Identity(), window=(8, 8), normalize=[[1, 2], [3, 4]]))
