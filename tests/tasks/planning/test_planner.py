"""The planner: what steps say of their results, the stages that they supply, and the options."""

import dataclasses
from dataclasses import replace

import numpy as np
import pytest
import zarr
from support import assert_same, job_of, noise, read, run, write
from support.commands import invoke

import tilewright as tw
from tilewright.storage.arrays.target import TableTarget, Target, recorded_target
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.planning.array_request import ArrayRequest
from tilewright.tasks.planning.options import RunOptions, SubmitOptions, SummaryOptions, declared, with_defaults
from tilewright.tasks.steps.builtin import BUILTINS, builtin_step
from tilewright.tasks.steps.step import ResolvedStep, Step, StepInput, as_step

IMAGE = ArrayDescription((2, 9, 8), np.dtype("uint16"), ("c", "y", "x"), ("channel", "space", "space"))
ops = tw.ops


def result_of(array, *steps):
    for step in steps:
        array = as_step(step).resolve(StepInput(array, {}, None)).result
    return array


@tw.task(halo=0, drop_axes="c", dtype="float32")
def brightest(tile):
    return tile.max(axis=0).astype("float32")


@pytest.mark.parametrize(
    ("steps", "changes"),
    [
        ([ops.copy], {}),
        ([ops.cast("int32")], {"dtype": np.dtype("int32")}),
        ([ops.cast("uint8")], {"dtype": np.dtype("uint8"), "source_units": False, "source_values": False}),
        ([ops.gaussian(1), ops.copy], {"source_values": False}),
        ([ops.gaussian(1, order=1)], {"dtype": np.dtype("float32"), "source_units": False, "source_values": False}),
        ([ops.rescale(scale=2), ops.median(3)], {"source_units": False, "source_values": False}),
    ],
)
def test_a_filter_says_what_still_holds_of_the_source(steps, changes):
    assert result_of(IMAGE, *steps) == replace(IMAGE, **changes)


def test_masks_and_labels_stay_what_they_are_only_under_steps_that_pick_values():
    mask = result_of(IMAGE, ops.threshold(1))
    assert (mask.binary, mask.from_mask, mask.dtype) == (True, True, np.uint8)
    assert (result_of(mask, ops.gaussian(1)).binary, result_of(mask, ops.gaussian(1)).from_mask) == (False, True)
    labels = result_of(mask, ops.label)
    assert all(result_of(labels, step).categorical for step in (ops.copy, ops.median(3), ops.downsample))
    assert not any(result_of(labels, step).categorical for step in (ops.uniform, ops.downsample(method="mean")))


def test_the_grid_of_a_result_leads_back_to_the_source():
    result = result_of(IMAGE, ops.downsample(2), brightest, ops.downsample((1, 2)))
    assert (result.shape, result.axes, result.dtype) == ((5, 2), ("y", "x"), np.float32)
    assert result.from_source.describe() == ["axis 1 x 1/2", "axis 2 x 1/4"]


@pytest.mark.parametrize(
    ("steps", "names"),
    [
        ([ops.gaussian(1), ops.threshold(9)], ["gaussian threshold"]),
        ([ops.label], ["find components", "number components", "label"]),
        ([ops.threshold(9), ops.label], ["threshold", "find components", "number components", "label"]),
    ],
)
def test_the_last_step_supplies_the_stages_and_the_record_gives_back_their_targets(steps, names, source, output):
    write(source, noise((8, 8)), 4)
    job = job_of(source, output, *steps)
    assert [stage.name for stage in job.stages] == names
    for stage, recorded in zip(job.stages, job.output.record.stages, strict=True):
        target = recorded_target(recorded)
        assert type(target) is type(stage.target) is (TableTarget if "components" in stage.name else Target)
        assert (target.folder, target.layout.grid) == (stage.target.folder, stage.target.layout.grid)
    assert not output.exists()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Flip(Operation):
    def apply(self, tile, context):
        return ~tile


@pytest.fixture
def flip_twice():
    """A step that the planner has never heard of, with a stage of its own."""

    @builtin_step()
    def flip_twice(setting):
        array = setting.array
        flip = Flip(input_dtype=array.dtype, dtype=array.dtype, halo=(0,) * len(array.shape))

        def stages(job):
            first = Stage("flip", job.sources, job.chain, Target(job.target.layout, ".tilewright/work/flip"))
            return [first, Stage("back", {SOURCE: first.target.source(job.output)}, Chain(array, (flip,)), job.target)]

        return ResolvedStep(array.derived(array.dtype, categorical=True), (flip,), {"parameters": {}}, stages)

    yield flip_twice
    del BUILTINS["flip_twice"]


def test_a_new_step_needs_nothing_of_the_planner(flip_twice, source, output):
    write(source, data := noise((6, 6), "uint8"), 4)
    invoke("run", source, output, "rescale", "scale=0.5", "flip_twice", "--inline")
    assert_same(read(output), np.rint(data / 2).astype("uint8"))
    assert [stage.name for stage in tw.verify(output).outputs[0].stages] == ["flip", "back"]
    assert zarr.open_array(output).attrs["categorical"] is True
    with pytest.raises(tw.RefusedError, match=r"flip_twice needs the whole array.*Run copy as a second job"):
        run(source, output, flip_twice, ops.copy)


def test_a_task_named_like_a_built_in_step_is_not_taken_for_it(source, output):
    @tw.task(halo=0)
    def copy(tile):
        return tile // 2

    write(source, noise((4, 4)), 2, attributes={"units": "K", "max": 9})
    run(source, output, copy)
    assert not {"units", "max"} & set(zarr.open_array(output).attrs)


def test_like_arrays_share_resolved_steps_and_keep_their_own_shapes(tmp_path, monkeypatch):
    for name, shape in {"a": (8, 8), "b": (5, 13)}.items():
        write(tmp_path / f"{name}.zarr", noise(shape), 4)
    resolved, resolve = [], Step.resolve
    monkeypatch.setattr(Step, "resolve", lambda step, setting: resolved.append(step) or resolve(step, setting))
    sources, output = [f"{tmp_path}/*.zarr"], f"{tmp_path}/out/{{name}}.zarr"
    request = ArrayRequest(sources=sources, output=output, steps=[ops.downsample(2)], options=with_defaults({}))
    assert [each.job.output.metadata.layout.shape for each in request.plan(lambda: None)] == [(4, 4), (3, 7)]
    assert len(resolved) == 1


@pytest.mark.parametrize(
    ("command", "options"),
    [("run", RunOptions), ("submit", SubmitOptions), ("measure", SummaryOptions), ("stats", SummaryOptions)],
)
def test_a_command_has_just_the_options_that_are_declared_for_it(command, options):
    listed = {line.split()[0] for line in invoke(command, "--help").stdout.splitlines() if line.startswith("  --")}
    spellings = {name: f"--{name.replace('_', '-').replace('inputs', 'input')}" for name in declared(RunOptions)}
    own = {"pixel_size"} if command == "measure" else set()  # A parameter of that command, as --units is.
    assert {name for name, spelling in spellings.items() if spelling in listed} == set(declared(options)) | own


def test_an_unknown_keyword_is_refused_with_the_nearest_option(source, output):
    with pytest.raises(tw.RefusedError, match=r"no option 'chunk'\. Did you mean 'chunks'"):
        tw.run(source, output, ops.copy, chunk=4)
    with pytest.raises(tw.RefusedError, match="no option 'chunks'"):
        tw.stats(source, chunks=4)
