"""What `--help` and `tilewright ops` say."""

import pydoc

import pytest
from support import noise, run, write
from support.commands import invoke, invoke_json
from typer.main import get_command

import tilewright as tw
from tilewright._cli.app import app
from tilewright.tasks.steps.docstrings import parameter_meanings


def one_line(text):
    return " ".join(text.split())


@pytest.mark.parametrize("name", tw.ops.__all__)
def test_every_parameter_of_a_step_has_a_meaning_in_ops_and_in_python(name):
    step = getattr(tw.ops, name)
    meanings = parameter_meanings(step.__doc__)
    assert list(meanings) == list(step.parameters)
    (described,) = invoke_json("ops", name)["steps"]
    assert {parameter["name"]: parameter["meaning"] for parameter in described["parameters"]} == meanings
    printed, helped = one_line(invoke("ops", name).stdout), one_line(pydoc.render_doc(step))
    for parameter, meaning in meanings.items():
        assert f"{parameter} {meaning} Takes " in printed and f"{parameter}: {meaning}" in helped
        assert meaning not in described["summary"]


@pytest.mark.parametrize(
    "entries",
    [
        "low, high: the ends\n        of the range.\n    gain: a factor",
        "Args:\n        low, high (int): the ends\n            of the range.\n        gain: a factor\n\n    Returns:\n"
        "        The tile.",
    ],
)
def test_a_users_task_may_explain_its_parameters_too(entries, tmp_path):
    code = "import tilewright as tw\n@tw.task(halo=0)\ndef clip(tile, low=0, high=9, gain=1, spare=2):\n"
    (file := tmp_path / f"clip_{len(entries)}.py").write_text(f'{code}    """Clips.\n\n    {entries}\n    """\n')
    (described,) = invoke_json("ops", f"{file}:clip")["steps"]
    meanings = [parameter["meaning"] for parameter in described["parameters"]]
    assert meanings == ["the ends of the range.", "the ends of the range.", "a factor", None]
    assert "gain   a factor. Takes" in invoke("ops", f"{file}:clip").stdout


def test_a_steps_docstring_is_no_part_of_a_job(source, output, monkeypatch):
    steps = [tw.ops.gaussian, tw.ops.tophat]  # Only the first has a pinned spelling.

    def job():
        return tw.ops.gaussian(sigma=1), tw.task(halo=0)(lambda tile: tile + len(steps))

    write(source, noise((4, 4)), 2)
    run(source, output, *job())
    for step in steps:
        for holder, name in ((step, "__doc__"), (step, "summary"), (step._build, "__doc__")):
            monkeypatch.setattr(holder, name, "Other words.")
    assert run(source, output, *job()).objects.reused == 4


@pytest.mark.parametrize("columns", [52, 61, 80])
def test_help_keeps_each_word_whole(columns):
    group = get_command(app)
    for command in (group, *group.commands.values()):
        context = command.context_class(command, info_name="tilewright", terminal_width=columns)
        printed = command.get_help(context)
        example = f"  tilewright {command.name} "
        assert all(len(line) <= columns or line.startswith(example) for line in printed.splitlines())
        for text in (command.help, *(parameter.help for parameter in command.params)):
            assert one_line(text) in one_line(printed)
    assert "missing-source," in invoke("run", "--help").stdout
