"""A model that is given as a graph is told from every other, so that a rerun never keeps another model's chunks."""

import warnings

import numpy as np
import pytest
from support import noise, read, run, write

import tilewright as tw

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
SAMPLE = torch.ones(1, 1, 8, 8)


class Variant(torch.nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number = number
        self.gain = torch.full((8, 8), float(number))  # Neither a parameter nor a buffer.


class InBlock(Variant):
    def forward(self, batch):
        with torch.no_grad():
            scaled = batch * self.number
        return scaled + 1


class Renamed(Variant):
    def forward(self, batch):
        return dict(zip("ab" if self.number == 2 else "ba", (batch * 2, batch * 3), strict=True))


class Rewired(Variant):
    def forward(self, batch):
        half, double = batch / 2, batch * 2
        return half - double if self.number == 2 else double - half


class WithTensor(Variant):
    def forward(self, batch):
        return batch * self.gain


def traced_product(gain):
    return torch.jit.trace(lambda batch: batch * gain, SAMPLE)


def convolution(seed):
    torch.manual_seed(seed)
    return torch.nn.Conv2d(1, 1, 5, padding=2, bias=False).eval()


def quantized(seed):
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(8, 8)).eval())


MODELS = {
    "exported block": lambda number: torch.export.export(InBlock(number), (SAMPLE,)),
    "exported names": lambda number: torch.export.export(Renamed(number), (SAMPLE,)),
    "traced submodule": lambda number: torch.jit.trace(torch.nn.Sequential(Rewired(number)), SAMPLE),
    "traced tensor": lambda number: torch.jit.trace(WithTensor(number), SAMPLE),
    "traced function": lambda number: traced_product(torch.full((8, 8), float(number))),
    "frozen weights": lambda number: torch.jit.freeze(torch.jit.script(convolution(number))),
    "quantized weights": lambda number: torch.jit.trace(quantized(number), SAMPLE),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_changed_graph_needs_consent_and_the_same_one_resumes(name, source, output):
    def step(number):
        return tw.ops.infer(MODELS[name](number), window=8, output="a" if name == "exported names" else None)

    options = {"device": "cpu"} if name == "quantized weights" else {}
    write(source, noise((8, 8), "float32"), 8)
    run(source, output, step(2), **options)
    first = read(output)
    assert run(source, output, step(2), **options).objects.computed == 0
    with pytest.raises(tw.RefusedError, match=r"model.*--accept new-code"):
        run(source, output, step(3), **options)
    run(source, output, step(3), overwrite=True, **options)
    assert not np.allclose(read(output), first)


@pytest.mark.gpu
def test_a_quantized_model_is_sent_to_the_cpu(source, output):
    write(source, noise((8, 8), "float32"), 8)
    with pytest.raises(tw.FailedError, match=r"quantized.*--device cpu"):
        run(source, output, tw.ops.infer(MODELS["quantized weights"](2), window=8))
