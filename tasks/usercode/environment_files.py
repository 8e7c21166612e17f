"""Tells the files that belong to a machine or an installation from the user's own."""

import fnmatch
import functools
import os
import re
import sys

from tilewright.tasks.usercode.user_code import is_library_file

_SYSTEM_FOLDERS = "/proc /sys /dev /etc /run /bin /sbin /lib /lib32 /lib64 /var/run /var/log /usr/local/cuda*"
# These lie within system folders, and are where users keep things.
_USER_FOLDERS = ("/dev/shm/", "/run/media/", "/run/user/")
# The folders of an installation, within /usr or a Python environment.
_PREFIX_FOLDERS = "bin etc include lib lib32 lib64 libexec sbin share ssl"
# Kernel caches, and credentials, which are renewed while a job runs. These names match in any folder.
_CACHES_AND_CREDENTIALS = (
    "__pycache__ .cupy .nv .triton torchinductor_* torch_extensions .cache/numba .cache/matplotlib "
    ".aws .azure .config/gcloud .netrc .ssh .cache/huggingface/token krb5cc_*"
)
# Environment variables that give the path of a toolkit, of credentials or of certificates.
_PATH_VARIABLES = (
    "CUDA_HOME CUDA_PATH AWS_CONFIG_FILE AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE "
    "GOOGLE_APPLICATION_CREDENTIALS SSL_CERT_FILE REQUESTS_CA_BUNDLE"
)


def is_environment_file(path: str) -> bool:
    """Whether an absolute path lies in a system folder, an installed package, a kernel cache or a store of logins."""
    configured = (os.environ.get(name, "").rstrip("/") for name in _PATH_VARIABLES.split())
    if any(root and f"{path}/".startswith(f"{root}/") for root in configured):
        return True
    if _caches_and_credentials_pattern().match(path):
        return True
    if _system_pattern().match(path) and not path.startswith(_USER_FOLDERS):
        return True
    return is_library_file(path)


@functools.cache
def _system_pattern() -> re.Pattern[str]:
    prefixes = {"/usr", "/usr/local", sys.prefix, sys.base_prefix}
    installed = [f"{prefix}/{name}" for prefix in prefixes for name in _PREFIX_FOLDERS.split()]
    return _tree_pattern([*_SYSTEM_FOLDERS.split(), *installed])


@functools.cache
def _caches_and_credentials_pattern() -> re.Pattern[str]:
    return _tree_pattern([f"*/{name}" for name in _CACHES_AND_CREDENTIALS.split()])


def _tree_pattern(patterns: list[str]) -> re.Pattern[str]:
    """A regular expression for the paths that these shell patterns match, and for all that lies below them."""
    return re.compile("|".join(fnmatch.translate(pattern + below) for pattern in patterns for below in ("", "/*")))
