import json
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest

from tilewright.core.errors import RefusedError
from tilewright.tasks.usercode.identity.fingerprint import describe_code, describe_value
from tilewright.tasks.usercode.importing import load_object

PRELUDE = """\
import abc, collections, contextlib, dataclasses, enum, functools, logging, math, pathlib, re, threading
import operator, typing
import numpy as np
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load `step` from a new folder. A line `--- name` starts a sibling file."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(text):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        for part in ("steps.py\n" + PRELUDE + textwrap.dedent(text)).split("\n--- "):
            name, _, source = part.partition("\n")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(source + "\n")
        return load_object(f"{folder}/steps.py:step")

    return load


def python(*arguments, seed="0", **options):
    environment = {**os.environ, "PYTHONHASHSEED": seed}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def before_and_after(text):
    """The two versions of a text in which `[[old|new]]` marks an edit."""
    head, rest = text.split("[[", 1)
    edit, tail = rest.split("]]", 1)
    return [head + choice + tail for choice in edit.split("|")]


def differing(one, other):
    return {key for key in one | other if one.get(key) != other.get(key)}


USE = "\ndef step(x): return V(x)"
HELPERS = "\n--- helpers.py\nK = [[1|2]]\ndef f(x): return x * K"
TASK = "from tilewright.tasks.steps.task import task as tiled\n"
KERNEL = "class RawKernel:\n def __init__(s, code, name, options=()): vars(s).update(locals())\n"

EDITS = [
    ("def step(x): return x * [[2|2.0]]", "step"),
    ("def step(x): return f'{x:[[3|4]]}'", "step"),
    ("def step(x, k=[[1|2]]): return x * k", "step"),
    ("K = [[1|True]]\ndef step(x, *, k=K): return x * k", "step"),
    ("K = [[0.0|-0.0]]\ndef step(x): return [K for _ in x]", "K"),
    ("K = [[1|2]]\ndef step(x):\n class C: k = K\n return C.k", "K"),
    ("def make(k): return lambda x: x * k\nV = make([[1|2]])" + USE, "V"),
    ("def a(x): return b(x)\ndef b(x): return a(x - [[1|2]])\nV = a" + USE, "b"),
    ("def a(x): return 1\ndef b(x): return 2\nV, W = [[a, b|b, a]]\ndef step(x): return V(x) - W(x)", "step"),
    ("W, V = lambda x: x + 1, lambda x: x + [[1|2]]" + USE, "V"),
    ("V = (lambda: lambda x: x + [[1|2]])()" + USE, "V"),
    ("from scipy.[[ndimage|signal]] import convolve as V" + USE, "step"),
    ("V = np.[[sin|cos]]" + USE, "step"),
    ("import helpers\ndef step(x): return helpers.f(x)" + HELPERS, "helpers.K"),
    ("import helpers\ndef step(x): return getattr(helpers, x)" + HELPERS, "helpers.K"),
    ("from helpers import f as V" + USE + HELPERS, "helpers.K"),
    ("def step(x):\n import helpers as h\n return (lambda: h.f(x))()" + HELPERS, "helpers.K"),
    ("def step(x):\n from helpers import K, f\n return K" + HELPERS, "helpers.K"),
    ("def step(x):\n import helpers\n return vars(helpers)[x]" + HELPERS, "helpers.K"),
    ("def make():\n import helpers\n return lambda x: helpers.f(x)\nV = make()" + USE + HELPERS, "helpers.K"),
    (
        "def step(x):\n import kit.a as a\n return a.f()\n--- kit/__init__.py\n"
        "\n--- kit/a.py\ndef f():\n from . import b\n return b.K\n--- kit/b.py\nK = [[1|2]]",
        "b.K",
    ),
    ("class B:\n def f(s): return [[1|2]]\nclass step(B): pass", "B.f"),
    ("class step:\n k = [[1|2]]", "step"),
    ("class step:\n __call__ = staticmethod(np.[[sin|cos]])", "step"),
    ("class step:\n @property\n def k(s): return [[1|2]]", "step.k"),
    ("class step:\n @functools.cached_property\n def k(s): return [[1|2]]", "step.k"),
    ("class step:\n @classmethod\n def k(s): return [[1|2]]", "step.k"),
    ("class step:\n k = [[class|static]]method(lambda s: 1)", "step"),
    ("class M(type):\n def __call__(c): return [[1|2]]\nclass step(metaclass=M): pass", "M.__call__"),
    ("@dataclasses.dataclass\nclass step:\n [[a: int; b: int|b: int; a: int]]", "step"),
    (
        "@dataclasses.dataclass\nclass step:\n a: list = dataclasses.field(default_factory=[[list|set]])",
        "step",
    ),
    ("class V(enum.Enum):\n A = [[1|2]]" + USE, "V"),
    ("class E(enum.Enum):\n A = 1; B = 2\nV = E.[[A|B]]" + USE, "V"),
    ("class V(typing.NamedTuple):\n a: int = [[1|2]]" + USE, "V"),
    ("class C:\n __slots__ = 'k'\nV = C(); V.k = [[1|2]]" + USE, "V"),
    ("class C:\n def f(s, x): return s.k\nc = C(); c.k = [[1|2]]; c.me = c; V = c.f" + USE, "V"),
    ("V = functools.partial(np.clip, a_min=[[1|2]])" + USE, "V"),
    ("def f(x, k): return k\nstep = functools.wraps(f)(functools.partial(f, k=[[1|2]]))", "f#2"),
    (TASK + "@tiled(halo=0)\ndef V(x): return [[1|2]]" + USE, "V"),
    ("@functools.lru_cache\ndef V(x): return [[1|2]]" + USE, "V"),
    ("@contextlib.contextmanager\ndef V(x): yield [[1|2]]" + USE, "V"),
    ("@functools.singledispatch\ndef V(x): pass\n@V.register\ndef _(x: int): return [[1|2]]" + USE, "_"),
    ("V = np.vectorize(lambda x: x, otypes='[[f|d]]'); V(1)" + USE, "V"),
    ("def d(f): return functools.wraps(f)(lambda x: f(x) + [[1|2]])\n@d\ndef step(x): pass", "d.<lambda>"),
    ("def d(f): return functools.wraps(f)(lambda x: f(x))\n@d\ndef step(x): return [[1|2]]", "step"),
    ("def f(x): return [[1|2]]\nV = {'a': ({f, abs},)}" + USE, "f"),
    ("V = dict([[a=1, b=2|b=2, a=1]])" + USE, "V"),
    ("V = np.zeros(9999); V[5000] = [[1|2]]" + USE, "V"),
    ("V = np.zeros(4, '[[i4|f4]]')" + USE, "V"),
    ("V = np.zeros([[(2, 3)|(3, 2)]])" + USE, "V"),
    ("V = np.ma.array([1, 2], mask=[0, [[0|1]]])" + USE, "V"),
    ("V = np.float[[32|64]](1)" + USE, "V"),
    ("V = np.dtype('[[<|>]]u2')" + USE, "V"),
    ("V = np.random.default_rng([[1|2]]).normal" + USE, "V"),
    ("V = pathlib.Path('[[a|b]]')" + USE, "V"),
    ("V = re.compile('a', [[0|re.I]])" + USE, "V"),
    (KERNEL + "V = RawKernel('x + [[1|2]]', 'k')" + USE, "V"),
    (KERNEL + "V = RawKernel('x', 'k', ('-DN=[[1|2]]',))" + USE, "V"),
    ("exec('def V(x): return round(x, [[a|b]]=1)')" + USE, "V"),
    ("exec('def V(x): return x [[<|>]] 1')" + USE, "V"),
]


@pytest.mark.parametrize(("text", "key"), EDITS)
def test_an_edit_changes_the_entry_of_what_was_edited(load, text, key):
    old, new = before_and_after(text)
    first, again, edited = (describe_code(load(version)) for version in (old, old, new))
    assert first == again
    assert differing(first, edited) == {key}


@pytest.mark.parametrize(
    "text",
    [
        "[[|# note\n\n]]def step(x): return x",
        "def step(x):\n [[|'Doc.'; ]]return x",
        "def step(x):\n def f():\n  [[pass|'Doc.']]\n return f",
        "def step(x): return [[x+16, 'a'|(\n x + 0x10,\n u\"a\",\n)]]",
        "def step(x[[|: int]]): return x",
        "class step:\n [[|'Doc.'; ]]k = 1",
        "def other(): return [[1|2]]\ndef step(x): return x",
        "W, V = lambda x: x + [[1|2]], lambda x: x + 3" + USE,
        "import helpers\ndef step(x): return helpers.g(x)" + HELPERS + "\ndef g(x): pass",
        "def step(x):\n import helpers\n return helpers.g(x)" + HELPERS + "\ndef g(x): pass",
        "V = logging.getLogger('[[a|b]]'), threading.Lock(), threading.RLock()" + USE,
        "with open(__file__) as V: V.read([[1|2]])" + USE,
        "@functools.cache\ndef V(x): pass\n[[|V(1)]]" + USE,
        KERNEL + "V = RawKernel('x', 'k'); V.compiled = [[None|threading.Thread()]]" + USE,
        TASK + "@tiled(halo=[[1|2]])\ndef step(x): return step(x)\nV, step = step, step.__wrapped__",
        TASK + "[[|@tiled(halo=lambda k: k)]]\ndef V(x): return V(x)" + USE,
        "def task(**options): return lambda f: f\n@task(halo=[[1|lambda k: 2 * k]])\ndef step(x): pass",
        "def step(x):\n import not_on_the_driver\n return __name__, __file__[[|  # note]]",
        "exec('''def V(x):\n [[|'Doc.'\n\n ]]for y in x:\n  if y in {'a', 'b'}: return y''')" + USE,
    ],
)
def test_an_edit_without_effect_changes_nothing(load, text):
    old, new = before_and_after(text)
    assert describe_code(load(old)) == describe_code(load(new))


SAMPLE = (
    PRELUDE
    + """
GAIN = np.float32(1.5)
NAMES = {"a", "b", "c", ("d", 1.5), frozenset("xyz")}
TABLE = collections.OrderedDict(kernel=np.eye(3), where=pathlib.Path("a/b"), word=re.compile("a+"))
log = logging.getLogger(__name__)
T = typing.TypeVar("T")
up, down = lambda x: x + 1, lambda x: x - 1

class Mode(enum.IntFlag):
    FAST = enum.auto()
    EXACT = enum.auto()

class Edge(enum.Enum):
    WRAP = "wrap"
    def pad(self): return self.value

class Point(typing.NamedTuple):
    x: int = 0

class Shaped(typing.Protocol):
    def shape(self): ...

@dataclasses.dataclass(frozen=True, slots=True, order=True)
class Settings:
    size: int
    modes: tuple = dataclasses.field(default_factory=lambda: (Mode.FAST | Mode.EXACT, Edge.WRAP))

class Base(abc.ABC, typing.Generic[T]):
    @abc.abstractmethod
    def __call__(self, tile): ...
    @functools.cached_property
    def origin(self): return Point(1), Shaped

@functools.lru_cache(maxsize=2)
def weights(n, /, *rest, scale=math.pi, **more):
    return [GAIN * i for i in range(n) if i in {1, 2}] or weights(n - 1)

STAGES = {up, down, weights, operator.add, np.sqrt, np.sum}

class step(Base[int]):
    settings = Settings(3)
    def __call__(self, tile):
        log.info(f"{tile!r:>{self.settings.size}} and {tile=}" "é")
        try:
            return super().origin, {name: TABLE for name in NAMES}, STAGES
        except* ValueError:
            import scipy.ndimage
"""
)
REPORT = (
    "import json; from tilewright.tasks.usercode.identity.fingerprint import *; print(json.dumps(describe_code(step)))"
)


def test_digests_are_the_same_on_every_python(load):
    """A failure here means that jobs started by an earlier release can no longer be resumed."""
    described = describe_code(load(SAMPLE))
    assert {"step", "step.__call__", "Base.origin", "Settings", "Edge.pad", "weights", "GAIN"} < set(described)
    assert describe_value(described) == "dict:9261cd155b1eda6d486111cb8c15e064"


def test_digests_do_not_depend_on_how_the_file_is_run(load, tmp_path):
    expected = describe_code(load(SAMPLE))
    (tmp_path / "other_name.py").write_text(SAMPLE + f"if __name__ == '__main__': {REPORT}")
    assert python("other_name.py", cwd=tmp_path, seed="1") == expected
    assert python("-c", f"from other_name import step; {REPORT}", cwd=tmp_path, seed="2") == expected


def test_a_library_installed_beside_the_users_files_is_still_a_library(load):
    def digests(vendored, own):
        text = "import vendored, own\ndef step(tile): return vendored.f(tile) + own.f(tile)"
        text += f"\n--- vendored.py\ndef f(x): return x + {vendored}\n--- own.py\ndef f(x): return x + {own}"
        found = describe_code(load(text + "\n--- vendored-1.dist-info/RECORD\nvendored.py,sha256=0,1"))
        del sys.modules["vendored"]
        return found

    assert digests(1, 1) == digests(2, 1) != digests(1, 2)


def test_notebook_cells_give_the_digests_of_a_file(load, tmp_path):
    pytest.importorskip("IPython")
    helper = "import math\n%time pass\ndef V(x): return math.sqrt(x) + %d"
    cells = [SAMPLE, REPORT + "\nfirst = describe_code(step)"]
    cells += [helper.replace("%d", "1") + USE, "second = describe_code(step)"]
    cells += [helper.replace("%d", "2"), "print(json.dumps([first, second, describe_code(step)]))"]
    program = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(ipython_dir={str(tmp_path)!r})
for cell in {cells!r}: shell.run_cell(cell, store_history=True).raise_error()
"""
    first, second, third = python("-c", program)
    assert first == describe_code(load(SAMPLE))
    assert second == describe_code(load("def V(x): return math.sqrt(x) + 1" + USE))
    assert differing(second, third) == {"V"}


def test_code_without_source_is_identified():
    first = python("-", input=SAMPLE + REPORT, seed="1")
    assert python("-", input="# note\n\n" + SAMPLE + REPORT, seed="2") == first
    # The edit is not to a member of a set, where it might also change the order, and so the set's digest.
    assert differing(python("-", input=SAMPLE.replace("Point(1)", "Point(2)") + REPORT), first) == {"Base.origin"}


@pytest.mark.parametrize("described_before", [False, True])
def test_a_file_edited_after_import_is_not_trusted(load, described_before):
    step = load("def step(x): return x + 1")
    before = describe_code(step) if described_before else None
    file = Path(step.__code__.co_filename)
    file.write_text(file.read_text().replace("x + 1", "x + 2"))
    assert describe_code(step) != describe_code(load("def step(x): return x + 2"))
    assert before in (None, describe_code(step))


def test_a_comment_added_after_import_changes_nothing(load):
    step = load("def step(x): return x + 1")
    file = Path(step.__code__.co_filename)
    file.write_text("# note\n" + file.read_text())
    assert describe_code(step) == describe_code(load("def step(x): return x + 1"))


def test_a_plugin_imported_in_the_body_is_seen_the_first_time(load):
    step = load(
        "from registry import OPS\ndef a():\n import plugin\ndef step(x): return OPS, b\ndef b(): a()"
        "\n--- registry.py\nOPS = {}\n--- plugin.py\nimport registry\nregistry.OPS['a'] = 1"
    )
    assert describe_code(step) == describe_code(step)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("V = [(i for i in ())]" + USE, "'V'.*generator"),
        ("V = np.frompyfunc(lambda x: x, 1, 1)" + USE, "'V'.*ufunc"),
        ("def step(x): return globals()[x]", "'step'.*computed names"),
        ("import sys\ndef step(x): return getattr(sys.modules[__name__], x)", "'step'.*computed names"),
        ("def step(x): return eval(x)", "'step'.*eval"),
        (
            "import importlib\ndef step(x): importlib.import_module('helpers')\n--- helpers.py\n",
            "import_module",
        ),
        ("def step(x):\n import helpers\n--- helpers.py\n1 / 0", "importing helpers fails.*ZeroDivision"),
    ],
)
def test_what_cannot_be_identified_is_refused_by_name(load, text, message):
    with pytest.raises(RefusedError, match=f"{message}.*version="):
        describe_code(load(text))


def test_a_library_imported_by_a_literal_name_is_accepted(load):
    assert describe_code(load("import importlib\ndef step(x): importlib.import_module('cupy')")).keys() == {"step"}


def test_a_late_import_of_another_folders_namesake_is_refused(load):
    first = load("def step(x):\n import helpers\n--- helpers.py\nK = 1")
    load("import helpers\ndef step(x): pass\n--- helpers.py\nK = 2")
    with pytest.raises(RefusedError, match="imports 'helpers', which is both"):
        describe_code(first)


def test_plain_parameters_describe_themselves():
    given = (
        None,
        True,
        3,
        0.5,
        "a",
        [np.int16(3), np.float32(0.5), np.True_],
        float("nan"),
        -np.float64("inf"),
    )
    assert json.dumps(describe_value(given)) == '[null, true, 3, 0.5, "a", [3, 0.5, true], "nan", "-inf"]'


def test_other_parameters_are_described_by_content(load):
    def values():
        yield from (np.eye(2), np.eye(3), np.array(1), np.zeros(0), 1j, 2j, {"a": 1}, {"a": 2}, b"a")
        yield from (np.sin, np.cos, np.float32, np.dtype("f4"), np.datetime64(1, "s"), threading.Lock())
        yield from (load(f"K = {k}\ndef step(x): return K") for k in (1, 2))

    described = [describe_value(value) for value in values()]
    assert described[0].startswith("ndarray:")
    assert len(set(described)) == len(described)
    assert described == [describe_value(value) for value in values()]
    assert describe_value(np.eye(4)[::2, ::2]) == described[0]
