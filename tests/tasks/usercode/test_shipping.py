import json
import pickle
import random
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tilewright.core.errors import RefusedError
from tilewright.tasks.usercode.shipping import pack, unpack

# Runs each program that it is sent in a fork: as clean as a new Python, without the cost of its imports.
FORKING = """
import contextlib, io, json, os, pathlib, sys, traceback
from tilewright.tasks.usercode.identity.fingerprint import describe_code
from tilewright.tasks.usercode.importing import load_object
from tilewright.tasks.usercode.shipping import pack, unpack
def save(name, value): pathlib.Path("..", name).write_bytes(pack(value))
def fetch(name): return unpack(pathlib.Path(name).read_bytes())

for request in sys.stdin:
    if not os.fork():
        folder, program = json.loads(request)
        os.chdir(folder)
        try:
            with contextlib.redirect_stdout(io.StringIO()) as printed: exec(program)
            print(json.dumps([printed.getvalue(), None]), flush=True)
        except BaseException:
            print(json.dumps([None, traceback.format_exc()]), flush=True)
        os._exit(0)
    if os.wait()[1]: sys.exit("The program crashed.")
"""

STEPS = """
import abc, concurrent.futures, contextlib, dataclasses, enum, functools, logging, threading, typing
import numpy as np
import helpers
from helpers import fibonacci

T = typing.TypeVar("T")
Size = typing.NewType("Size", int)
log = logging.getLogger(__name__)

class Kernel(enum.Enum):
    BOX = (1, 2)
    def __init__(self, low, high): self.width = high - low

@dataclasses.dataclass(frozen=True)
class Settings:
    size: Size
    extra: list = dataclasses.field(default_factory=list)

class Base(abc.ABC, typing.Generic[T]):
    def child(self): return Model
    @functools.cached_property
    def weights(self): return np.ones(2)

class Model(Base[int]):
    def __call__(self): return super().child() is type(self) and self.weights.sum()

@functools.singledispatch
def kind(x): return "other"
@kind.register
def _(x: int): return "int"

@contextlib.contextmanager
def opened(): yield "open"

def counter():
    count = 0
    def add():
        nonlocal count
        count += 1
    return add, lambda: count
add, count = counter()

def step(x: T):
    import kit.inner
    from kit.inner import late as renamed
    log.debug("running")
    add()
    helpers.remember(x)
    with opened() as state:
        return [
            helpers.LAST, fibonacci(30), kit.inner.late(), renamed(), Kernel.BOX.width, float(Model()()),
            dataclasses.asdict(dataclasses.replace(Settings(1), size=2)), kind(1), kind(""), state, count(),
            concurrent.futures.Future.__name__,
        ]
"""
FILES = {
    "steps.py": STEPS,
    "helpers.py": """
        import functools, threading
        UNUSED = threading.Lock()
        LAST = None
        def remember(x):
            global LAST
            LAST = x
        @functools.lru_cache(maxsize=None)
        def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
    """,
    "kit/__init__.py": "",
    "kit/inner.py": "def late():\n from . import values\n return values.K",
    "kit/values.py": "K = 7",
}
RESULT = "[5, 832040, 7, 7, 1, 2.0, {'size': 2, 'extra': []}, 'int', 'other', 'open', 1, 'Future']"


@pytest.fixture(scope="module")
def python():
    """Run a program in a folder, as the main module of a process of its own."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-B", "-c", FORKING], **pipes) as process:

        def python(folder, program):
            print(json.dumps([str(folder), textwrap.dedent(program)]), file=process.stdin, flush=True)
            printed, error = json.loads(process.stdout.readline())
            assert error is None, error
            return printed.strip()

        yield python


@pytest.fixture
def driver(python, tmp_path):
    """Run a program among the user's files, which are gone afterwards."""

    def driver(files, program):
        for name, text in files.items():
            (tmp_path / "user" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "user" / name).write_text(textwrap.dedent(text))
        output = python(tmp_path / "user", program)
        shutil.rmtree(tmp_path / "user")
        return output

    return driver


@pytest.mark.parametrize(
    "program",
    [
        "save('job', load_object('steps.py:step'))",
        "import steps; save('job', steps.step)",
        "exec(open('steps.py').read()); save('job', step)",
        "import steps; save('job', unpack(pack(steps.step)))",
    ],
    ids=["by path", "imported", "main", "twice"],
)
def test_code_runs_where_its_files_are_absent(driver, python, tmp_path, program):
    driver(FILES, program)
    assert python(tmp_path, "print(fetch('job')(5)); assert 'helpers' not in sys.modules") == RESULT


def test_code_keeps_its_identity_on_the_way(driver, python, tmp_path):
    files = {
        "steps.py": "def step():\n import helpers\n return helpers.f()",
        "helpers.py": "def f(): return 1",
    }
    sent = driver(files, "from steps import step; save('job', step); print(describe_code(step))")
    assert python(tmp_path, "print(describe_code(fetch('job')))") == sent


def test_two_versions_live_side_by_side_and_ignore_the_workers_files(driver, python, tmp_path):
    steps = "K = 1\nclass Model:\n def __call__(self):\n  import helpers\n  return K, helpers.K"
    program = """
        import helpers, steps
        save("old", steps.Model)
        steps.K = helpers.K = 2
        save("new", steps.Model)
    """
    driver({"steps.py": steps, "helpers.py": "K = 1"}, program)
    (tmp_path / "helpers.py").write_text("K = 3")
    program = "import helpers; old, new = fetch('old')(), fetch('new')(); print(old(), new(), helpers.K)"
    assert python(tmp_path, program) == "(1, 1) (2, 2) 3"


def test_packing_leaves_the_driver_as_it_was(driver):
    program = """
        import cloudpickle, steps
        method = steps.Model.__call__
        assert unpack(pack(steps.Model)) is not steps.Model and steps.Model.__call__ is method
        print(cloudpickle.list_registry_pickle_by_value())
    """
    assert driver(FILES, program) == "set()"


def test_a_module_used_as_a_value_travels_whole(driver, python, tmp_path):
    files = {
        "steps.py": "import helpers\ndef step(name): return getattr(helpers, name)",
        "helpers.py": "K = 4",
    }
    driver(files, "save('job', load_object('steps.py:step'))")
    assert python(tmp_path, "print(fetch('job')('K'))") == "4"


def test_tasks_and_library_decorators_travel(driver, python, tmp_path):
    steps = """
        import numpy as np
        from tilewright.tasks.steps.task import task
        double = np.vectorize(lambda x: 2 * x, otypes="d")
        double(1)
        @task(halo=lambda depth: depth)
        @np.errstate(divide="ignore")
        def step(tile, *, depth): return step(double(tile), depth=depth - 1) if depth else 1 / tile
    """
    driver({"steps.py": steps}, "save('job', load_object('steps.py:step').__wrapped__)")
    program = "import numpy as np; np.seterr('raise'); print(fetch('job')(np.arange(2), depth=2).tolist())"
    assert python(tmp_path, program) == "[inf, 0.25]"


def test_workers_do_not_share_one_random_sequence():
    assert unpack(pack(random.random)) is random.random
    assert unpack(pack(np.random.normal)) is np.random.normal


def test_libraries_travel_by_reference():
    assert unpack(pack([textwrap.dedent, RefusedError, shutil])) == [textwrap.dedent, RefusedError, shutil]


def test_a_traceback_quotes_the_users_line(driver, python, tmp_path):
    driver({"steps.py": "def step():\n\n    return 1 / 0\n"}, "save('job', load_object('steps.py:step'))")
    shown = python(tmp_path, "try: fetch('job')()\nexcept ZeroDivisionError: print(traceback.format_exc())")
    assert 'steps.py", line 3, in step\n    return 1 / 0' in shown


def test_what_cannot_be_sent_is_refused_by_name(driver):
    steps = """
        import threading
        STATE = {"locks": [threading.Lock()]}
        def helper(): return STATE
        def a(): return helper()
        def b(rows=(i for i in ())): pass
        class Model: pass
        c = Model()
        c.guard = threading.Lock()
    """
    program = """
        for name in "abc":
            try: pack(load_object("steps.py:" + name))
            except ValueError as error: print(type(error).__name__, error)
    """
    lines = driver({"steps.py": steps}, program).splitlines()
    culprits = ["'STATE' (used by helper)", "a default argument of b", "'Model.guard'"]
    for line, culprit in zip(lines, culprits, strict=True):
        assert line.startswith(f"RefusedError Cannot send {culprit}") and "__init__" in line


def test_another_python_is_refused():
    with pytest.raises(RefusedError, match=r"started on Python 3\.2,"):
        unpack(pickle.dumps((3, 2)) + pickle.dumps(None))
