"""A run's messages go through `logging`, and the terminal shows those of the runs that are not quiet."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import noise, run, write
from support.commands import invoke

import tilewright as tw
from tilewright.cluster.engine.engine import Engine


def test_a_quiet_run_prints_nothing_but_its_messages_reach_a_handler(source, output, said, capsys):
    write(source, noise(4), 2)
    handlers = list(logging.getLogger("tilewright").handlers)
    run(source, output, tw.ops.copy, quiet=True)
    assert capsys.readouterr().err == ""
    assert said[-1].startswith("Complete: 2 of 2 chunks done")
    assert logging.getLogger("tilewright").handlers == handlers


def test_runs_on_several_threads_are_each_printed_once_or_not_at_all(tmp_path, capsys, monkeypatch):
    together, engine_run = threading.Barrier(3, timeout=60), Engine.run
    monkeypatch.setattr(Engine, "run", lambda *arguments: (engine_run(*arguments), together.wait()))

    def copy(chunks):
        write(source := tmp_path / f"{chunks}.zarr", noise(chunks), 1)
        run(source, tmp_path / f"out-{chunks}.zarr", tw.ops.copy, quiet=chunks == 3)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(copy, (2, 3, 4)))
    printed = capsys.readouterr().err
    assert [printed.count(f"Complete: {n} of {n} chunks") for n in (2, 3, 4)] == [1, 0, 1]


def test_in_a_run_of_many_a_message_names_its_output_even_with_a_percent_sign(tmp_path, capsys):
    for name in ("a", "100%s"):
        write(tmp_path / f"{name}.zarr", noise(4), 2)
    arguments = f"{tmp_path}/*.zarr", f"{tmp_path}/out/{{name}}.zarr", tw.ops.copy
    run(*arguments)
    (tmp_path / "out/100%s.zarr/c/0").unlink()
    run(*arguments)
    assert f"\n{tmp_path}/out/100%s.zarr: Recomputing 1 of the chunks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "counted"),
    [(["copy"], "4 chunks"), (["copy", "--shards", "4,2"], "2 shards"), (["label"], "chunks and tables")],
)
def test_counts_say_what_they_count(words, counted, source, output):
    write(source, noise((4, 4)), 2)
    assert f"{counted} done" in invoke("run", source, output, *words, "--inline").stderr
    assert f"{counted} are intact" in invoke("verify", output).stdout


def test_widening_a_trial_names_the_stages_that_it_repeats_and_none_of_their_files(source, output, capsys):
    write(source, noise((8, 8)), 4)
    run(source, output, tw.ops.label(), region="0:4")
    run(source, output, tw.ops.label())
    printed = capsys.readouterr().err
    assert "of 'number components', as their input changed." in printed and ".tilewright" not in printed
