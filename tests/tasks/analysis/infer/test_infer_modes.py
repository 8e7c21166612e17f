"""A model runs in evaluation mode however it is wrapped, or is refused."""

import functools

import numpy as np
import pytest
from support import chunk_files, noise, read, run, snapshot, write

import tilewright as tw
from tilewright.tasks.analysis.infer.model import Model
from tilewright.tasks.usercode.identity.fingerprint import describe_code

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:Converting a tensor")
DATA = noise((8, 16), "float32")
WINDOW = 1, 8, 8


def network():
    """Each pixel's result depends on that pixel alone, unless it is in training."""
    norm = nn.BatchNorm2d(1)
    norm.running_mean += 3
    return nn.Sequential(nn.Dropout(), norm)


GLOBAL = network()


def apply(module, batch):
    return module.to(batch.device)(batch)


class Holder:
    def __init__(self, module):
        self.parts = {"first": [module]}

    def __call__(self, batch):
        return apply(self.parts["first"][0], batch)


class Ensemble(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.members = [module]  # PyTorch does not look inside a list.

    def forward(self, batch):
        return apply(self.members[0], batch)


WRAPPERS = {
    "closure": lambda module: lambda batch: apply(module, batch),
    "default": lambda module: lambda batch, module=module: apply(module, batch),
    "decorated": lambda module: torch.no_grad()(lambda batch: apply(module, batch)),
    "partial": lambda module: functools.partial(apply, module),
    "method": lambda module: Holder(module).__call__,
    "object": Holder,
    "list in a module": Ensemble,
    "global": lambda _: lambda batch: apply(GLOBAL, batch),
}


@pytest.fixture
def infer(source, output):
    write(source, DATA, 8)
    return lambda model, **options: run(source, output, tw.ops.infer(model, window=8, **options))


def assert_evaluated(output):
    np.testing.assert_allclose(read(output), (DATA - 3) / np.sqrt(1 + 1e-5), atol=1e-3)


@pytest.mark.parametrize("channels", [None, 1])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_module_is_evaluated_and_the_callers_is_left_alone(wrapper, channels, infer, output):
    model = WRAPPERS[wrapper](module := network())
    infer(model, channels=channels)
    assert_evaluated(output)
    for each in (module, GLOBAL):
        assert all(part.training for part in each.modules())
        assert (each[1].running_mean.item(), each[1].num_batches_tracked.item()) == (3, 0)
    assert infer(model, channels=channels).objects.computed == 0


def test_a_modules_own_method_is_evaluated(source, output):
    write(source, DATA, 8)
    run(source, output, tw.ops.infer(network().forward, window=8), device="cpu")
    assert_evaluated(output)


class Forgetful(nn.Module):
    def forward(self, batch):
        return functional.dropout(batch)


class AlwaysDropping(nn.Sequential):
    def train(self, mode=True):
        return super().train(True)


def attend(batch):
    return functional.scaled_dot_product_attention(batch, batch, batch, dropout_p=0.5)


STUCK = {
    "dropout": lambda batch: functional.dropout(batch, training=True),
    "dropout in a module": Forgetful(),
    "dropout in inference mode": torch.inference_mode()(lambda batch: functional.dropout2d(batch)),
    "a module that ignores eval": AlwaysDropping(nn.Dropout()),
    "attention": attend,
    "rrelu": lambda batch: functional.rrelu(batch, training=True),
    "norm": lambda batch: functional.batch_norm(batch, torch.zeros(1), torch.ones(1), training=True),
    "built inside": lambda batch: network()(batch),
    "switched back": lambda batch: GLOBAL.train()(batch),
}


@pytest.mark.parametrize("channels", [None, 1])
@pytest.mark.parametrize("name", STUCK)
def test_training_that_cannot_be_switched_off_is_refused(name, channels, infer, output):
    with pytest.raises(tw.RefusedError, match=r"in training mode.*\.eval\(\).*training=False"):
        infer(STUCK[name], channels=channels)
    assert not output.exists()


@pytest.mark.parametrize("channels", [None, 1])
@pytest.mark.parametrize("form", ["traced", "exported"])
def test_a_model_saved_in_training_mode_is_refused_however_it_is_given(form, channels, infer, output, tmp_path):
    sample, path = (torch.rand(1, *WINDOW),), str(tmp_path / "model.pt2")
    if form == "traced":
        torch.jit.save(module := torch.jit.trace(network(), sample, check_trace=False), path)
    else:
        torch.export.save(program := torch.export.export(network(), sample), path)
        module = program.module()

    def loading(batch):
        return (torch.jit.load(path) if form == "traced" else torch.export.load(path).module())(batch)

    for model in (tmp_path / "model.pt2", loading):
        with pytest.raises(tw.RefusedError, match="in training mode"):
            infer(model, channels=channels)
    with pytest.raises(tw.RefusedError, match="Give it as an exported program, or as a file"):
        infer(lambda batch: module(batch), channels=channels)
    assert not output.exists()


def test_workers_catch_a_model_that_the_driver_cannot_try(infer, output):
    def model(batch):
        assert batch.any(), "the driver's window of zeros stands in for its lack of a GPU"
        return functional.dropout(batch)

    with pytest.raises(tw.FailedError, match=r"runs \S*dropout in training mode"):
        infer(model, channels=1)
    assert not chunk_files(output)


def test_a_compiled_model_is_still_compiled_after_it_was_watched(infer, output, tmp_path):
    def model(batch, log=str(tmp_path / "compiled")):
        def backend(graph, _):
            open(log, "w").close()
            return graph

        assert batch.any()
        return torch.compile(lambda x: (x - 3) / (1 + 1e-5) ** 0.5, backend=backend)(batch)

    infer(model, channels=1, batch=1)
    assert_evaluated(output)
    assert (tmp_path / "compiled").exists()


def first_identity(model):
    """What version 0.1.0 recorded of any Python model."""
    return {"code": describe_code(model)}


def evaluating(module):
    return lambda batch: apply(module.eval(), batch)


@pytest.mark.parametrize(
    ("model", "changed"),
    [
        (network(), False),
        (Holder(network().eval()), False),
        (evaluating(network()), False),
        (Holder(nn.Sequential(nn.Conv2d(1, 1, 1), nn.Dropout(0.0), nn.InstanceNorm2d(1), nn.GroupNorm(1, 1))), False),
        (Holder(nn.Dropout()), True),
        (Holder(nn.BatchNorm2d(1)), True),
        (Holder(nn.TransformerEncoderLayer(8, 1)), True),
        (Ensemble(network()), True),
        (functools.partial(lambda first, rest, batch: rest(first(batch)), evaluating(network()), network()), True),
        (functools.partial(lambda module, batch: batch * module.training, nn.Identity()), True),
    ],
)
def test_only_a_model_that_used_to_run_in_training_mode_is_another_job(model, changed):
    assert (Model(model).identity(WINDOW) != first_identity(model)) == changed


def test_chunks_made_in_training_mode_are_neither_mixed_nor_reused(infer, source, output, monkeypatch):
    model = Holder(network())
    with monkeypatch.context() as patch:  # As version 0.1.0 ran it.
        patch.setattr(Model, "identity", lambda *_: first_identity(model))
        patch.setattr("tilewright.tasks.analysis.infer.torch_network.switch_to_evaluation", lambda _: None)
        patch.setattr("tilewright.tasks.analysis.infer.modes.is_training", lambda _: False)
        infer(model)
    before = snapshot(output)
    with pytest.raises(tw.RefusedError, match=r"model mode was unset, now evaluation.*--overwrite"):
        infer(model)
    assert snapshot(output) == before
    run(source, output, tw.ops.infer(model, window=8), overwrite=True)
    assert_evaluated(output)
