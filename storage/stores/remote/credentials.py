"""Builds obstore's clients from this process's environment and files."""

import base64
import configparser
import errno
import os
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from tilewright.storage.stores.remote.errors import StoreError, no_credentials
from tilewright.storage.stores.remote.urls import WEB_SCHEMES, Origin

# The settings that are no secret, by obstore's name, and the variables that give each.
_SETTINGS: dict[str, dict[str, tuple[str, ...]]] = {
    "s3": {
        "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
        "skip_signature": ("AWS_SKIP_SIGNATURE",),
    },
    "gs": {"base_url": ("GOOGLE_BASE_URL",), "skip_signature": ("GOOGLE_SKIP_SIGNATURE",)},
    "az": {
        "endpoint": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
        "account_name": ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"),
        "skip_signature": ("AZURE_SKIP_SIGNATURE",),
    },
}
_AWS_IDENTITIES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_INDIRECT = {"role_arn", "credential_process", "sso_session", "sso_start_url", "login_session"}


def settings(origin: Origin) -> dict[str, str]:
    """Where a bucket is, as far as this process is told."""
    found = {}
    if origin.scheme == "s3":
        profile = _aws_profile()
        found = {"endpoint": profile.get("endpoint_url", ""), "region": profile.get("region", "")}
    for name, variables in _SETTINGS.get(origin.scheme, {}).items():
        found[name] = next(filter(None, map(os.environ.get, variables)), found.get(name, ""))
    return {name: value for name, value in found.items() if value}


def client(origin: Origin, inherited: Mapping[str, str], options: dict[str, Any], retries: dict[str, Any]) -> Any:
    """`inherited` fills in the settings that this process lacks. obstore reads the other variables itself."""
    from obstore import store

    stores: Any = store
    # Plain HTTP is used only where the user's own URL or endpoint says so.
    common = {"client_options": {**options, "allow_http": True}, "retry_config": retries}
    if origin.scheme in WEB_SCHEMES:
        if origin.login:
            login = origin.login if ":" in origin.login else f"{origin.login}:"
            headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
            common["client_options"]["default_headers"] = headers
        return stores.HTTPStore(f"{origin}/?{origin.query}" if origin.query else str(origin), **common)
    config: dict[str, Any] = {**inherited, **settings(origin)}
    if origin.scheme == "s3" and not _is_true(config.get("skip_signature", "")):
        config |= _aws_credentials()
    kind = {"s3": stores.S3Store, "gs": stores.GCSStore, "az": stores.AzureStore}[origin.scheme]
    return kind(origin.host, **config, **common)


def _is_true(text: str) -> bool:
    return text.lower() in ("1", "true", "on", "yes", "y")


def _aws_credentials() -> dict[str, Any]:
    """What obstore does not look up: profiles, and AWS's own switches for the metadata service."""
    named, profile = os.environ.get("AWS_PROFILE"), _aws_profile()
    if os.environ.get("AWS_ACCESS_KEY_ID") or (not named and any(map(os.environ.get, _AWS_IDENTITIES))):
        return {}
    if _INDIRECT & set(profile):
        return {"credential_provider": _from_botocore()}
    if "aws_access_key_id" in profile:
        names = ("access_key_id", "secret_access_key", "session_token")
        return {name: profile[f"aws_{name}"] for name in names if f"aws_{name}" in profile}
    if named and not profile:
        raise StoreError(errno.EINVAL, f"there is no AWS profile named {named}. Check AWS_PROFILE")
    if _is_true(os.environ.get("AWS_EC2_METADATA_DISABLED", "")):
        raise no_credentials("s3")
    service = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")
    return {"metadata_endpoint": service.rstrip("/")} if service else {}


def _aws_profile() -> dict[str, str]:
    name = os.environ.get("AWS_PROFILE") or "default"
    found: dict[str, str] = {}
    files = (
        (os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"), ["default"] * (name == "default") + [f"profile {name}"]),
        (os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), [name]),
    )
    for path, sections in files:
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(os.path.expanduser(path))
        except (configparser.Error, UnicodeError):  # Their text would quote the file.
            raise StoreError(errno.EINVAL, f"{path} is not a valid AWS settings file. Mend it") from None
        for section in filter(parser.has_section, sections):
            found.update(parser.items(section))
    return found


def _from_botocore() -> Callable[[], dict[str, Any]]:
    try:
        from botocore.session import Session
    except ImportError:
        raise StoreError(
            errno.EINVAL, "the AWS profile uses single sign-on, a role or a process. Install botocore for that"
        ) from None
    session = Session()

    def provide() -> dict[str, Any]:
        try:
            keys = session.get_credentials().get_frozen_credentials()
        except Exception as error:
            problem = f"the AWS profile gave no credentials ({type(error).__name__}). Log in again, or mend it"
            raise StoreError(errno.EACCES, problem) from None
        # botocore renews keys 15 minutes before they expire, and obstore asks again 5 before this.
        expiry = datetime.now(UTC) + timedelta(minutes=10)
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": expiry,
        }

    provide()  # Here its error can be told; inside a request it would be wrapped.
    return provide
