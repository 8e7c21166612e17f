"""What a result and a run offer a notebook: `open`, a table, and progress."""

import json
import os
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from support import assert_same, half_done, noise, read, run, write
from support.groups import image

import tilewright as tw
from tilewright.core.result import OutputResult


@pytest.fixture
def data(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(source, values := noise((8, 8), "uint8") % 4, 2)
    return values


def test_a_result_opens_its_array_read_only(data, source, output, tmp_path):
    array = run(source, output, tw.ops.copy, zarr_format=2).open()
    assert_same(array[...], data)
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    assert_same(tw.status(output).open()[...], data)
    values = image(tmp_path / "image.zarr")
    assert_same(run("image.zarr", "copy.ome.zarr", tw.ops.copy, pyramid=1).open()[...], values)


def test_a_result_opens_an_array_in_a_bucket(data, source, s3):
    for name, options in {"plain": {}, "sharded": {"shards": 4}}.items():
        array = run(source, f"{s3.bucket()}/{name}.zarr", tw.ops.copy, **options).open()
        assert_same(array[1:6, 3:], data[1:6, 3:])


def test_one_of_many_outputs_is_chosen_by_position_or_name(data, source):
    write("second.zarr", data + 1, 4)
    result = run([source, "second.zarr"], "out/{name}.zarr", tw.ops.copy)
    for which in (1, -1, "second", "second.zarr", "out/second.zarr"):
        assert_same(result.open(which)[...], data + 1)
    for which in (None, 2, -3, "out", "sec"):
        with pytest.raises(tw.RefusedError, match="Give `open` the position of one"):
            result.open(which)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_table_opens_as_columns(name, data, source):
    columns = tw.measure(source, source, to=name, inline=True).open()
    labels, sizes, *_, means = columns.values()
    assert (labels.tolist(), sizes.tolist()) == ([1, 2, 3], np.bincount(data.ravel())[1:].tolist())
    assert (labels.dtype.kind in "iu", means.dtype.kind, means.tolist()) == (True, "f", [1, 2, 3])
    np.testing.assert_equal(tw.status(name).open(), columns)


def test_a_file_of_statistics_does_not_open_as_its_checkpoint(data, source):
    tw.stats(source, to="s.json", inline=True)
    with pytest.raises(tw.RefusedError, match=r"s\.json"):
        tw.status("s.json").open()


@tw.task(halo=0, table=True)
def wells(tile):
    return {
        "y": [0, 1, 2, 3],
        "x": 0,
        "well": ["1_2", "007", "1e3", None],
        "-note": ["=A1", "'-x", 'a,"b"\r\n' + "c" * 200_000, ""],
        "is_empty": [True, False, False, True],
        "count": [1, None, 3, 4],
    }


def test_a_csv_file_opens_with_the_values_that_parquet_has(data, source):
    from_csv, from_parquet = (run(source, name, wells, tile=8).open() for name in ("t.csv", "t.parquet"))
    assert from_csv["well"].tolist() == ["1_2", "007", "1e3", None]
    assert from_csv["is_empty"].dtype == bool
    np.testing.assert_equal(from_csv, from_parquet)


def test_what_is_not_complete_does_not_open(data, source, output):
    earlier = run(source, output, tw.ops.copy)
    half_done(source, output, tw.ops.rescale(offset=1), overwrite=True)
    planned = run(source, "other.zarr", tw.ops.copy, dry_run=True)
    results = {"not complete": earlier, "parts of it": tw.status(output), "no output to open": planned}
    for message, result in (results | {"result.statistics": tw.stats(source, inline=True)}).items():
        with pytest.raises(tw.RefusedError, match=message):
            result.open()
        assert cells(result)["State"].startswith(result.state)


def cells(result):
    table = ElementTree.fromstring(result._repr_html_())
    assert {element.tag for element in table.iter()} == {"table", "tr", "th", "td"}
    return {row[0].text: row[1].text for row in table}


def test_the_table_keeps_text_as_text_and_hides_secrets(data, source, tmp_path):
    shown = cells(run(source, name := "<img src=x onerror=f()>&.zarr", tw.ops.copy))
    assert shown["Output"] == str(tmp_path / name)
    assert shown["Chunks"] == "16 of 16 done: 16 computed, 0 reused"
    output = OutputResult("https://me:hunter22@localhost/a\udcff?sig=abcdef", "failed", [])
    shown = cells(tw.Result(state="failed", outputs=[output], error="</td>token=abcdef \x1b" + "x" * 5000))
    assert shown["Output"] == "https://***@localhost/a\\udcff?***"
    assert shown["Error"].startswith("</td>token=*** \\x1b") and len(shown["Error"]) < 700


def test_the_callback_hears_of_each_stage_from_its_start_to_its_end(data, source, output):
    updates = []
    result = run(source, output, tw.ops.threshold(1), tw.ops.label, progress=updates.append, quiet=True)
    for stage in result.outputs[0].stages:
        counts = [update.done for update in updates if update.stage == stage.name]
        assert counts == sorted(set(counts)) and counts[0] < counts[-1] == stage.objects.total
    assert updates[-1] == tw.ProgressUpdate("label", 16, 16, "chunk")
    write("second.zarr", data, 4)
    run([source, "second.zarr"], "out/{name}.zarr", tw.ops.copy, progress=updates.append)
    assert updates[-1] == tw.ProgressUpdate("2 arrays", 20, 20, "chunk")
    with pytest.raises(tw.RefusedError, match="function of one argument"):
        run(source, "other.zarr", tw.ops.copy, progress=True)
    assert not os.path.exists("other.zarr")


@tw.task(halo=0)
def slowly(tile):
    import time

    time.sleep(0.04)
    return tile + 1


def test_an_error_in_the_callback_suspends_the_run_and_is_raised(data, source, output):
    heard = []

    def stop(update):
        if update.done:
            heard.append(update.done)
            raise LookupError("enough")

    write(source, data, 1)
    with pytest.raises(LookupError, match="The same call resumes it"):
        run(source, output, slowly, tile=1, progress=stop, check=False)
    status = tw.status(output)
    assert status.state == "suspended" and len(heard) == 1 and heard[0] <= status.objects.done < 64

    with pytest.raises(ZeroDivisionError, match="progress callback"):
        run(source, output, slowly, tile=1, progress=lambda update: 1 / (update.total - update.done))
    assert run(source, output, slowly).objects.computed == 0
    assert_same(read(output), data + 1)


CELL = """
import time
import tilewright as tw

@tw.task(halo=0)
def slowly(tile):
    time.sleep(0.05)
    return tile

tw.run("in.zarr", "out.zarr", slowly, tile=2, inline=True)
"""


def test_a_real_kernel_shows_a_live_bar_and_a_table(data, tmp_path, monkeypatch):
    client = pytest.importorskip("jupyter_client.manager")
    (kernels := tmp_path / "kernels/here").mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernels / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "", "language": "python"}))
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    messages = []
    with client.run_kernel(kernel_name="here") as kernel:
        assert kernel.execute_interactive(CELL, output_hook=messages.append, timeout=200)["content"]["status"] == "ok"

    def shown(kind):
        return [message["content"] for message in messages if message["msg_type"] == kind]

    (first,), updates, (table,) = shown("display_data"), shown("update_display_data"), shown("execute_result")
    assert all(update["transient"] == first["transient"] for update in updates)
    bars = [ElementTree.fromstring(each["data"]["text/html"]).find("progress") for each in (first, *updates)]
    values = [int(bar.get("value")) for bar in bars]
    assert values == sorted(values) and (values[0], values[-1]) == (0, 16) and len(set(values)) > 2
    assert "16 computed" in table["data"]["text/html"]


def test_the_status_of_a_file_opens_that_file_and_not_its_checkpoint(data, source):
    tw.measure(source, to="t.csv", inline=True)
    assert tw.status("t.csv").open()["size"].tolist() == np.bincount(data.ravel())[1:].tolist()
    tw.stats(source, to="s.json", inline=True)
    with pytest.raises(tw.RefusedError, match=r"Its figures are in .*s\.json"):
        tw.status("s.json").open()
