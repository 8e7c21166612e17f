"""ONNX models, against the same networks in PyTorch."""

import functools
import os
import pickle
import shutil
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from support import GPU, cli_json, noise, read, run, write

import tilewright as tw
from tilewright.cluster.submit.step_transport import to_portable
from tilewright.tasks.analysis.infer.onnx_network import OnnxNetwork, require_cuda

torch, onnx, onnxruntime = map(pytest.importorskip, ("torch", "onnx", "onnxruntime"))
HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
if GPU and not HAS_CUDA:
    pytest.skip("this ONNX Runtime has no CUDA", allow_module_level=True)

from support.windows import TwoHeads, ValidUNet, assert_close, padded_network, predict, slide  # noqa: E402

FREE = {"image": {0: "batch", 2: "y", 3: "x"}}


@pytest.fixture
def export(tmp_path):
    """Saves a module as ONNX, in a folder of its own, and perhaps with its weights in other files."""

    def save(module, shape=(1, 1, 8, 8), dtype=torch.float32, weights=None, inputs=("image",), **options):
        (path := tmp_path / "model/net.onnx").parent.mkdir(exist_ok=True)
        samples = (torch.zeros(shape, dtype=dtype),) * len(inputs)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, samples, path, input_names=list(inputs), dynamo=False, **options)
        if weights:
            (file := path.parent / weights).parent.mkdir(exist_ok=True)
            file.unlink(missing_ok=True)
            onnx.save(onnx.load(path), path, save_as_external_data=True, location=weights, size_threshold=0)
        return path

    return save


def expected(module, data, window=8, **options):
    return slide(functools.partial(predict, module), data[None], window, **options)


@pytest.fixture
def data(source):
    write(source, values := noise((20, 26), "float32") / 1000, 6)
    return values


@pytest.mark.parametrize("batch", [None, 1, 3])
@pytest.mark.parametrize("tile", [6, 30])
def test_it_agrees_with_pytorch_at_any_batch_and_tile(batch, tile, export, data, source, output):
    file = export(module := padded_network(), (batch or 1, 1, 8, 10), dynamic_axes=None if batch else FREE)
    run(source, output, tw.ops.infer(file, window=None if batch else (8, 10), blend="flat"), tile=tile)
    assert_close(read(output), expected(module, data, (8, 10)))
    assert run(source, output, tw.ops.infer(file, window=(8, 10), blend="flat")).objects.computed == 0


def test_a_fixed_window_is_found_to_be_cropped(export, data, source, output):
    run(source, output, tw.ops.infer(export(module := ValidUNet(), (2, 1, 16, 16)), blend="flat"))
    assert_close(read(output), expected(module, data, 16, crop=4))


@pytest.mark.parametrize("head", ["flows", 1])
def test_output_chooses_by_name_or_position(head, export, data, source, output):
    file = export(module := TwoHeads(), output_names=["mask", "flows"])
    run(source, output, tw.ops.infer(file, blend="flat", output=head))
    assert_close(read(output), expected(module.flows, data))


def test_float16_inputs_and_values_beyond_them(export, data, source, output, fresh):
    file = export(padded_network().half(), dtype=torch.float16)
    run(source, output, tw.ops.infer(file, blend="flat"))
    assert_close(read(output), expected(padded_network(), data), tolerance=5e-3)
    write(bright := fresh(), np.full((8, 8), 65535, "u2"), 8)
    with pytest.raises(tw.FailedError, match=r"takes float16.*normalize"):
        run(bright, fresh(), tw.ops.infer(file))


def test_weights_in_another_file_count_in_the_job_and_travel_with_it(export, data, source, output):
    file = export(padded_network(), weights="data/weights.bin")
    graph = file.read_bytes()
    run(source, output, step := tw.ops.infer(file, blend="flat"))
    assert_close(read(output), expected(padded_network(), data))
    sent = pickle.dumps(to_portable([step], ()))

    export(padded_network(seed=1), weights="data/weights.bin")
    assert file.read_bytes() == graph
    with pytest.raises(tw.RefusedError, match=r"model.*changed"):
        run(source, output, step)
    shutil.rmtree(file.parent / "data")
    with pytest.raises(tw.RefusedError, match=r"keeps weights in .*weights.bin, which cannot be read"):
        run(source, output, step)
    assert run(source, output, pickle.loads(sent)[0].to_step()).objects.computed == 0


def test_weights_outside_the_models_folder_are_refused(export, data, source, output):
    file = export(padded_network(), weights="weights.bin")
    model = onnx.load(file, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    file.write_bytes(model.SerializeToString())
    shutil.copy(file.parent / "weights.bin", file.parent.parent)
    with pytest.raises(tw.RefusedError, match="outside its folder"):
        run(source, output, tw.ops.infer(file))


class Sum(torch.nn.Module):
    def forward(self, *batches):
        return sum(batches)


TRAINING = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}


@pytest.mark.parametrize(
    ("module", "saving", "options", "message"),
    [
        (Sum(), {}, {"window": 6}, "takes 1,8,8 as channels and window, but would be given 1,6,6"),
        (Sum(), {"shape": (1, 8, 8, 1)}, {"window": 8}, "has its channels last"),
        (Sum(), {"dynamic_axes": FREE}, {}, "needs a value for window"),
        (Sum(), {}, {"half": True}, "half is for PyTorch"),
        (Sum(), {"dtype": torch.int32}, {}, r"takes tensor\(int32\)"),
        (Sum(), {"inputs": ("a", "b")}, {}, "inputs are a, b"),
        (TwoHeads(), {"output_names": ["mask", "flows"]}, {"channels": 2}, "2 outputs. Choose one of mask, flows"),
        (torch.nn.Conv2d(1, 1, 3, 2, 1), {}, {}, "strided or resized"),
        (torch.nn.Dropout(), TRAINING, {}, "training mode, in which Dropout"),
        (torch.nn.BatchNorm2d(1), TRAINING, {}, "training mode, in which BatchNormalization"),
    ],
)
def test_refusals(module, saving, options, message, export, data, source, output):
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, tw.ops.infer(export(module, **saving), **options))
    assert not output.exists()


def test_a_file_that_is_cut_short_is_refused(export, data, source, output):
    file = export(padded_network())
    file.write_bytes(file.read_bytes()[:300])
    with pytest.raises(tw.RefusedError, match="is not an ONNX model, or is cut short"):
        run(source, output, tw.ops.infer(file))


def test_it_needs_no_pytorch_and_turns_telemetry_off(export, data, source, output):
    program = (
        "import os, sys; sys.modules['torch'] = None; import tilewright as tw; "
        "tw.run(*sys.argv[1:3], tw.ops.infer(sys.argv[3], blend='flat'), inline=True)"
    )
    # The hook stops the program before the library could start with its telemetry on.
    guard = (
        "import os, sys; sys.addaudithook(lambda event, arguments: event == 'import' and "
        "arguments[0] == 'onnxruntime' and os.environ.get('ORT_DISABLE_TELEMETRY') != '1' and os._exit(9)); "
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    file = export(padded_network())
    subprocess.run([sys.executable, "-c", guard + program, source, output, file], check=True, env=environment)
    assert_close(read(output), expected(padded_network(), data))


@pytest.mark.ray
def test_weights_in_another_file_reach_rays_workers(export, data, source, output):
    file = export(padded_network(), weights="net.onnx.data")
    cli_json("run", source, output, "infer", f"model={file}", "blend=flat", "--workers", 1)
    assert_close(read(output), expected(padded_network(), data))


@pytest.mark.skipif(HAS_CUDA, reason="this ONNX Runtime has CUDA")
def test_a_gpu_worker_never_falls_back_to_the_cpu(export):
    with pytest.raises(tw.FailedError, match=r"has no CUDA.*onnx-gpu"):
        OnnxNetwork(export(padded_network()), None).load("cuda")


def test_a_session_that_computes_on_the_cpu_is_not_taken_for_one_on_a_gpu(export):
    (network := OnnxNetwork(export(padded_network()), None)).load("cpu")
    providers, subgraphs = network._session.get_providers(), network._session.get_provider_graph_assignment_info()
    with pytest.raises(tw.FailedError, match="could not start CUDA"):
        require_cuda(providers, subgraphs)
    with pytest.raises(tw.FailedError, match=r"would run the model's .*Conv.* on the CPU"):
        require_cuda(["CUDAExecutionProvider", *providers], subgraphs)
    shapes = SimpleNamespace(ep_name=providers[0], get_nodes=lambda: [SimpleNamespace(op_type="Gather")])
    require_cuda(["CUDAExecutionProvider", *providers], [shapes])


@pytest.mark.gpu
def test_it_runs_in_device_memory_on_the_current_stream(export):
    import cupy

    network, values = OnnxNetwork(export(module := padded_network()), None), noise((1, 1, 8, 8), "float32") / 1000
    with cupy.cuda.Stream(non_blocking=True) as stream:
        result = network(1, lambda _: cupy.asarray(values), xp=cupy, half=False, watch=False)
        assert_close(result.get()[0], predict(module, values[0]))
    assert network._session.get_provider_options()["CUDAExecutionProvider"]["user_compute_stream"] == str(stream.ptr)
