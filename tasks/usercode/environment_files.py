"""Tells the files that belong to a machine or an installation from the user's own."""

import fnmatch
import functools
import os
import re
import sys

from tilewright.tasks.usercode.user_code import is_library_file

_SYSTEM = "/proc /sys /dev /etc /run /bin /sbin /lib /lib32 /lib64 /var/run /var/log /usr/local/cuda*"
# These lie within system folders, and are where users keep things.
_USERS = ("/dev/shm/", "/run/media/", "/run/user/")
_WITHIN_A_PREFIX = "bin etc include lib lib32 lib64 libexec sbin share ssl"
# Kernel caches, and credentials, which are renewed while a job runs.
_ANYWHERE = (
    "__pycache__ .cupy .nv .triton torchinductor_* torch_extensions .cache/numba .cache/matplotlib "
    ".aws .azure .config/gcloud .netrc .ssh .cache/huggingface/token krb5cc_*"
)
_VARIABLES = (
    "CUDA_HOME CUDA_PATH AWS_CONFIG_FILE AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE "
    "GOOGLE_APPLICATION_CREDENTIALS SSL_CERT_FILE REQUESTS_CA_BUNDLE"
)


def is_environment_file(path: str) -> bool:
    """Whether an absolute path lies in a system folder, an installed package, a kernel cache or a store of logins."""
    configured = (os.environ.get(name, "").rstrip("/") for name in _VARIABLES.split())
    if any(place and f"{path}/".startswith(f"{place}/") for place in configured) or _anywhere().match(path):
        return True
    return bool(_system().match(path) and not path.startswith(_USERS)) or is_library_file(path)


@functools.cache
def _system() -> re.Pattern[str]:
    prefixes = {"/usr", "/usr/local", sys.prefix, sys.base_prefix}
    installed = [f"{prefix}/{name}" for prefix in prefixes for name in _WITHIN_A_PREFIX.split()]
    return _within([*_SYSTEM.split(), *installed])


@functools.cache
def _anywhere() -> re.Pattern[str]:
    return _within([f"*/{name}" for name in _ANYWHERE.split()])


def _within(patterns: list[str]) -> re.Pattern[str]:
    """Matches what these shell patterns do, and all that lies below."""
    return re.compile("|".join(fnmatch.translate(pattern + below) for pattern in patterns for below in ("", "/*")))
