"""Ray's private interface is used in one module, which can be loaded alone."""

import re
import subprocess
import sys

from support import ROOT

COMPAT = ROOT / "cluster/ray/compat.py"


def test_no_other_source_file_mentions_rays_private_modules():
    private = re.compile(r"\bray\._|\bfrom ray import _")
    sources = [
        path for folder in ("api", "cluster", "core", "storage", "tasks") for path in ROOT.glob(f"{folder}/**/*.py")
    ]
    assert [path for path in sources if private.search(path.read_text())] == [COMPAT]


def test_loading_it_by_path_imports_only_the_standard_library():
    program = "import runpy, sys; runpy.run_path(sys.argv[1])"
    # Without site-packages, PYTHONPATH and the working folder, no other import can succeed.
    subprocess.run([sys.executable, "-I", "-S", "-c", program, COMPAT], check=True)
