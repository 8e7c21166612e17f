"""The program that a submission runs on the cluster's head. It travels with the job.

Until it has compared versions it uses only the standard library, so that any cluster can say what it lacks.
"""

import importlib.metadata
import importlib.util
import json
import runpy
import sys
from pathlib import Path
from typing import Any

# The files that come with this program.
MANIFEST_FILE = "tilewright.json"  # The job's name and action, and the versions that it needs.
PAYLOAD_FILE = "tilewright.pickle"  # What the action works on.


def message_prefix(name: str) -> str:
    """What starts the lines of this job's log that are messages for the client."""
    return f"::{name}:: "


def send_to_client(name: str, **message: Any) -> None:
    """Sends the client a message, as a line of JSON in the log of the job of this name."""
    print("\n" + message_prefix(name) + json.dumps(message), file=sys.stderr, flush=True)


def _version_problem(manifest: Any) -> str:
    """Why this Python cannot run the job, or an empty string if it can."""
    if importlib.util.find_spec("tilewright") is None:
        return (
            f"The cluster's Python, {sys.executable}, has no Tilewright. Install it on every node, "
            "and start Ray with that environment first on the PATH."
        )
    try:
        version = importlib.metadata.version("tilewright")
    except importlib.metadata.PackageNotFoundError:
        version = "unknown"
    if version != manifest["version"]:
        return (
            f"The cluster has Tilewright {version}, but this machine has {manifest['version']}. "
            "Install the same version on both."
        )
    python = "{}.{}".format(*sys.version_info)
    if manifest["python"] not in (None, python):  # It is None for a job that brings no code.
        return (
            f"The cluster runs Python {python}, but this machine runs {manifest['python']}, and your own tasks "
            f"travel as compiled code. Submit from Python {python}."
        )
    return ""


def main() -> None:
    """Runs the job, or refuses it if the cluster's versions are not the client's."""
    folder = Path(__file__).parent
    manifest = json.loads((folder / MANIFEST_FILE).read_text())
    if problem := _version_problem(manifest):
        send_to_client(manifest["name"], result={"state": "refused", "error": problem})
        print("tilewright:", problem, file=sys.stderr)
        sys.exit(2)
    sys.argv[1:] = [str(folder)]
    runpy.run_module("tilewright._head", run_name="__main__")  # As `python -m tilewright._head FOLDER` would.


if __name__ == "__main__":
    main()
