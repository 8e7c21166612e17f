"""Calls Slurm's programs."""

import os
import subprocess

from tilewright.core.errors import RefusedError


def call(*words: str, script: str = "") -> str:
    """Runs one of Slurm's programs with `script` as its input, and returns what it prints. Refuses if it fails."""
    # Such variables change what the two programs select.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(words, input=script, capture_output=True, text=True, env=environment, check=False)
    except FileNotFoundError:
        raise RefusedError(f"Slurm's {words[0]} is not on the PATH. Run this on the cluster's login node.") from None
    if done.returncode:
        raise RefusedError(f"{words[0]} failed: {done.stderr.strip() or f'exit status {done.returncode}'}")
    return done.stdout


def queued_jobs() -> dict[str, set[str]]:
    """The states of this user's unfinished jobs, such as PENDING and RUNNING, by the jobs' names."""
    states: dict[str, set[str]] = {}
    for line in call("squeue", "--all", "--noheader", f"--user={os.getuid()}", "--format=%T %j").splitlines():
        state, _, name = line.strip().partition(" ")
        states.setdefault(name, set()).add(state)
    return states


def cancel_jobs(name: str) -> None:
    """Cancels this user's jobs of a name. Those that run get SIGTERM."""
    call("scancel", f"--user={os.getuid()}", f"--name={name}")
