"""The files in deploy/ that no test can run, checked against the schemas and parsers of what will read them."""

import copy
import functools
import gzip
import json
import re
import shlex
import tomllib
from importlib.resources import files

import jsonschema
import pytest
import yaml
from support import DATA, ROOT, assert_same, needs_data, noise, read, run, write
from support.commands import invoke

import tilewright as tw

DEPLOY = ROOT / "deploy"
CLUSTER, JOB, LAUNCHER = (
    yaml.safe_load((DEPLOY / name).read_text())
    for name in ("kuberay/cluster.yaml", "kuberay/job.yaml", "aws-spot.yaml")
)
SPECS = pytest.mark.parametrize("spec", [CLUSTER["spec"], JOB["spec"]["rayClusterSpec"]], ids=["cluster", "job"])


def closed(schema):
    """Kubernetes may drop an unknown field in silence, so here it is an error."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(each) for name, each in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = closed(schema[key])
    return schema


@functools.cache
def validator(api, kind):
    with gzip.open(DATA / "kuberay" / f"ray.io_{kind.lower()}s.yaml.gz") as file:
        spec = yaml.load(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]
    (served,) = (each for each in spec["versions"] if f"{spec['group']}/{each['name']}" == api and each["served"])
    return jsonschema.Draft4Validator(closed(served["schema"]["openAPIV3Schema"]))


def problems(manifest):
    return [error.message for error in validator(manifest["apiVersion"], manifest["kind"]).iter_errors(manifest)]


def parse_ray_start(words):
    """Only parses: nothing is started."""
    from ray.scripts.scripts import start

    return start.make_context("start", list(words)).params


@needs_data
@pytest.mark.parametrize("manifest", [CLUSTER, JOB], ids=["cluster", "job"])
def test_a_manifest_fits_kuberays_schema(manifest):
    assert problems(manifest) == []


@needs_data
def test_the_schema_notices_a_slip_deep_in_a_manifest():
    manifest = copy.deepcopy(JOB)
    (group,) = manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    group["template"]["spec"]["tolerations"][0]["efect"] = "NoSchedule"
    group["rayStartParams"]["num-gpus"] = 1
    assert sorted(problems(manifest)) == [
        "1 is not of type 'string'",
        "Additional properties are not allowed ('efect' was unexpected)",
    ]


@SPECS
def test_the_head_keeps_off_the_spot_nodes_that_the_workers_ask_for(spec):
    head, (workers,) = spec["headGroupSpec"], spec["workerGroupSpecs"]
    (spot,) = workers["template"]["spec"]["nodeSelector"]
    (term,) = head["template"]["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]
    assert term["matchExpressions"] == [{"key": spot, "operator": "DoesNotExist"}]
    assert workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 1


@SPECS
def test_a_manifest_suits_the_images_ray(spec):
    assert f"ARG RAY={spec['rayVersion']}\n" in (DEPLOY / "Dockerfile").read_text()
    head, workers = (
        parse_ray_start(f"--{name}={value}" for name, value in group["rayStartParams"].items())
        for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])
    )
    assert (head["num_cpus"], workers["object_store_memory"]) == (0, 256 << 20)


def test_the_jobs_entrypoint_runs(source, output, fresh):
    write(source, noise((12, 12)), 4)
    program, verb, _, _, *words = shlex.split(JOB["spec"]["entrypoint"])
    assert program == "tilewright"
    here = "--address=", "--device=cpu", "--workers=1", "--inline"
    invoke(verb, source, output, *words, *here)
    run(source, expected := fresh(), tw.ops.gaussian(sigma=2), device="cpu")
    assert_same(read(output), read(expected))


def test_the_launcher_file_fits_rays_schema():
    schema = json.loads(files("ray").joinpath("autoscaler/ray-schema.json").read_text())
    jsonschema.validate(LAUNCHER, schema)
    with pytest.raises(jsonschema.ValidationError, match="max_worker"):
        jsonschema.validate(LAUNCHER | {"max_worker": 1}, schema)
    head, worker = (
        parse_ray_start(shlex.split(LAUNCHER[f"{role}_start_ray_commands"][-1])[2:]) for role in ("head", "worker")
    )
    assert worker["address"] == f"$RAY_HEAD_IP:{head['port']}"


def test_the_launchers_machines_fit_ec2s_schema_and_only_workers_are_spot():
    """Ray's schema lets anything pass in `node_config`."""
    pytest.importorskip("botocore")
    from botocore.loaders import Loader
    from botocore.model import ServiceModel
    from botocore.validate import validate_parameters

    shape = ServiceModel(Loader().load_service_model("ec2", "service-2")).operation_model("RunInstances").input_shape
    for name, kind in LAUNCHER["available_node_types"].items():
        machine = kind["node_config"]
        validate_parameters(machine | {"MinCount": 1, "MaxCount": 1}, shape)
        assert machine["InstanceType"] in shape.members["InstanceType"].enum
        assert ("InstanceMarketOptions" in machine) == (name != LAUNCHER["head_node_type"])


def test_the_launchers_containers_ask_s3_in_their_own_region():
    assert f"--env=AWS_REGION={LAUNCHER['provider']['region']}" in LAUNCHER["docker"]["run_options"]


def test_the_image_gets_all_that_the_package_is_built_from():
    text, project = (DEPLOY / "Dockerfile").read_text(), tomllib.loads((ROOT / "pyproject.toml").read_text())
    copied = {name for names in re.findall(r"^COPY (.*) /src", text, re.MULTILINE) for name in names.split()}
    folders = project["tool"]["setuptools"]["package-dir"].values()
    assert copied == {"pyproject.toml", "setup.py", project["project"]["readme"], *folders}
    assert " gcc " in text  # Without it pip succeeds, and leaves the C libraries out.
    assert re.search(r"ARG EXTRA=(\w+)", text)[1] in project["project"]["optional-dependencies"]
