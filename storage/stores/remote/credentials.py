"""Builds obstore's clients from this process's environment and files.

obstore and boto3 are imported late, so that a job on local files does not wait for them.
"""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from tilewright.storage.stores.remote.errors import StoreError, no_credentials
from tilewright.storage.stores.remote.urls import WEB_SCHEMES, Origin

ABSENT_403_VARIABLE = "TILEWRIGHT_403_IS_ABSENT"
# The settings that are no secret, by name (obstore's, for a bucket), and the variables that give each.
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
    **{scheme: {"absent_403": (ABSENT_403_VARIABLE,)} for scheme in WEB_SCHEMES},
}
# botocore renews keys 15 minutes before they expire, and obstore asks again 5 before this time is up.
_AWS_KEYS_TTL = timedelta(minutes=10)


def read_settings(origin: Origin) -> dict[str, str]:
    """A store's settings that are no secret, from this process's environment or else its AWS profile."""
    settings = {}
    if origin.scheme == "s3":
        with _translating_aws_errors():
            session = _aws_session(makes_requests=False)
            profile = session.full_config["profiles"].get(session.profile or "default", {})
        settings = {"endpoint": profile.get("endpoint_url", ""), "region": profile.get("region", "")}
    for name, variables in _SETTINGS.get(origin.scheme, {}).items():
        for variable in variables:
            if value := os.environ.get(variable):
                settings[name] = value
                break
    return {name: value for name, value in settings.items() if value}


def build_client(origin: Origin, settings: Mapping[str, str], options: dict[str, Any], retries: dict[str, Any]) -> Any:
    """Builds obstore's client for a bucket or web server. obstore reads the variables beyond `settings` itself."""
    from obstore import store

    stores: Any = store
    # Plain HTTP is used only where the user's own URL or endpoint says so.
    common = {"client_options": {**options, "allow_http": True}, "retry_config": retries}
    if origin.is_web:
        common["client_options"]["default_headers"] = origin.headers
        return stores.HTTPStore(f"{origin}/?{origin.query}" if origin.query else str(origin), **common)
    config: dict[str, Any] = dict(settings)
    if origin.scheme == "s3" and not is_true(config.get("skip_signature", "")):
        config |= _aws_credentials()
    store_class = {"s3": stores.S3Store, "gs": stores.GCSStore, "az": stores.AzureStore}[origin.scheme]
    return store_class(origin.host, **config, **common)


def is_true(text: str) -> bool:
    """Whether a setting's text means yes."""
    return text.lower() in ("1", "true", "on", "yes", "y")


def _aws_credentials() -> dict[str, Any]:
    """obstore's options for signing S3 requests: with the keys that boto3 finds, or else the machine's role.

    boto3 tries keys in the environment, a profile's role, a web identity, the profile's single sign-on, keys or
    process, and a container's role.
    """
    from obstore.auth.boto3 import Boto3CredentialProvider

    with _translating_aws_errors():
        session = _aws_session(makes_requests=True)
        # botocore must not ask the instance metadata service, for a role or for its "auto" defaults.
        session.get_component("credential_provider").remove("iam-role")
        session.set_config_variable("defaults_mode", "legacy")
        has_keys = session.get_credentials() is not None
    if not has_keys:
        return _machine_role()
    provider = Boto3CredentialProvider(session, ttl=_AWS_KEYS_TTL)

    def provide() -> Any:
        with _translating_aws_errors():
            return provider()

    provide()  # Here its error can be told; inside a request it would be wrapped.
    return {"credential_provider": provide}


def _machine_role() -> dict[str, Any]:
    """obstore's options for asking the metadata service. It does not read AWS's own switches for that."""
    if is_true(os.environ.get("AWS_EC2_METADATA_DISABLED", "")):
        raise no_credentials("s3")
    service = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")
    return {"metadata_endpoint": service.rstrip("/")} if service else {}


def _aws_session(*, makes_requests: bool) -> Any:
    """A botocore session for the profile that AWS_PROFILE names, or for the default one if that is unset or empty."""
    from botocore.session import Session

    # The profile is given as a default. Given outright, it would switch off the keys in the environment.
    variables = {"profile": (None, None, os.environ.get("AWS_PROFILE") or None, None)}
    # Registering the handlers of requests is nearly all that a session costs.
    return Session(session_vars=variables, include_builtin_handlers=makes_requests)


@contextlib.contextmanager
def _translating_aws_errors() -> Iterator[None]:
    """Turns botocore's errors into ours, without their text, which can quote a file or a process's output."""
    from botocore.exceptions import ConfigParseError, ProfileNotFound

    try:
        yield
    except ConfigParseError as error:
        raise StoreError(errno.EINVAL, f"{error.kwargs['path']} is not a valid AWS settings file. Mend it") from None
    except ProfileNotFound as error:
        problem = f"there is no AWS profile named {error.kwargs['profile']}. Check AWS_PROFILE"
        raise StoreError(errno.EINVAL, problem) from None
    except Exception as error:
        cause = type(error).__name__
        problem = f"the AWS profile or environment gave no credentials ({cause}). Log in again, or mend it"
        raise StoreError(errno.EACCES, problem) from None
