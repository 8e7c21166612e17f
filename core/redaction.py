"""Keeps secrets out of whatever is stored or shown, and control characters out of terminals.

A parameter is secret by its name, if it is text or a number of six digits or more. So are a URL's login and query, and
a text that holds such as "password=...". Those count in a job by a salted hash, since `key=` often names a dataset, and
`--accept new-code` admits a new value. The values of environment variables with such names are blanked too.
"""

import functools
import hashlib
import os
import re
from collections.abc import Callable
from typing import Any

HIDDEN = "***"  # Shown in place of a secret.

_SECRET_WORDS = {"key", "token", "password", "secret", "credential", "auth", "apikey", "passwd", "authorization"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # One word of a name in snake, camel or upper case.

# Each pattern has two groups: what introduces a secret, and the secret.
_URL_QUERY_AND_LOGIN = re.compile(r"(://[^?]*\?)(.+)", re.DOTALL), re.compile(r"(://)([^/?]+)(?=@)")
# A password with a slash makes no valid URL, but it gets typed.
_PASSWORD_WITH_SLASH = re.compile(r"(://)([^/?:@\s]{0,200}:(?!\d+/)[^?@\s]{0,200})(?=@)")
_SECRETS_IN_TEXT = (
    _PASSWORD_WITH_SLASH,
    re.compile(r"(://[^?\s]{0,2000}\?)([^\s'\"<>]+)"),  # A URL's query.
    re.compile(r"(://)([^/?\s]{1,2000})(?=@)"),  # A URL's login.
    re.compile(r"((?<![^\s'\"])/[^?\s]{0,2000}\?)([\w.%-]+=[^\s'\"<>]*)"),  # A URL's path, as urllib3 quotes it.
    re.compile(r"(\b(?:Bearer|Authorization: \w+) )([\w.~+/=-]{8,})"),  # An HTTP header.
)
# name=value or "name": "value". Its groups are the name, the separator and the value.
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)(=|["']: ?(?=["']))(?=("[^"\n]*"|'[^'\n]*'|[^\s,;&)}\]'"]+))""")
# Control characters other than tab and line feed, and those that change the direction of text.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_MIN_REGISTERED_LENGTH = 4  # A shorter secret would blank parts of every message.
_MIN_ENVIRONMENT_LENGTH = 12  # Settings such as AUTH_MODE=token are shorter, and no secrets.
_HARMLESS_VALUE = re.compile(r"[-+]?\d{1,5}(\.\d+)?|true|false|none|\.{3,4}", re.IGNORECASE)  # As in max_tokens=512.
_registered: set[tuple[str, str]] = set()  # The names and values given to `register_secret`.


def is_secret_name(name: str) -> bool:
    """Whether a parameter or variable has a word such as "key" or "token" in its name."""
    return any(word.lower().removesuffix("s") in _SECRET_WORDS for word in _WORD.findall(name))


def is_secret(name: str, value: object) -> bool:
    """Whether a value counts as a secret by its name: text does, and a long number, which may be typed as one."""
    if not is_secret_name(name):
        return False
    return isinstance(value, str) or (type(value) is int and not _HARMLESS_VALUE.fullmatch(str(value)))


def register_secret(name: str, value: str) -> None:
    """Has this process blank a parameter's value from now on, wherever it shows."""
    _registered.add((name, value))


def redact(text: str) -> str:
    """Blanks the secrets in a message: logins and queries of URLs, values with a secret's name, and known values."""
    for secret in sorted(_known_secrets(), key=len, reverse=True):
        for spelling in {secret, repr(secret)[1:-1]}:
            if spelling in text:
                text = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", HIDDEN, text)
    return redact_patterns(text)


def redact_patterns(text: str) -> str:
    """Blanks the secrets that patterns find. Unlike `redact`, it gives the same result in every process."""
    for pattern in _SECRETS_IN_TEXT:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    for match in reversed(list(_ASSIGNMENT.finditer(text))):
        if is_secret_name(match[1]) and not _HARMLESS_VALUE.fullmatch(match[3]):
            text = text[: match.start(3)] + HIDDEN + text[match.end(3) :]
    return text


def redact_word(word: str) -> str:
    """Blanks the secrets in one word of a command, or in a location. The rest stays as typed, so that it runs again."""
    typed_value = word.partition("=")[2]
    word = replace_url_secrets(_PASSWORD_WITH_SLASH.sub(rf"\1{HIDDEN}", word), lambda secret: HIDDEN)
    name, _, value = word.partition("=")
    parameter = name.replace("-", "_")
    if not value or name.startswith("-") or not parameter.isidentifier():
        return word
    secret_by_name = is_secret_name(name) and not _HARMLESS_VALUE.fullmatch(value)
    if secret_by_name or (parameter, typed_value) in _registered:
        return f"{name}={HIDDEN}"
    return f"{name}={redact_patterns(value)}"


def has_redacted_part(text: str) -> bool:
    """Whether a text has stars just where a secret would be blanked, as when it is copied from `status`."""
    restored = text.replace(HIDDEN, "a-long-secret")
    return restored != text and redact_patterns(restored) == text


def replace_url_secrets(text: str, replacement: Callable[[str], str]) -> str:
    """Replaces the login and the query of a text that holds one URL."""
    for pattern in _URL_QUERY_AND_LOGIN:
        text = pattern.sub(lambda match: match[1] + replacement(match[2]), text)
    return text


@functools.lru_cache(256)
def salted_hash(secret: str, salt: str) -> str:
    """A hash to store in place of a secret, where a change must still show. It is slow, so that guessing is too."""
    return HIDDEN + hashlib.scrypt(ascii(secret).encode(), salt=salt.encode(), n=1 << 14, r=8, p=1, dklen=12).hex()


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with `change` applied to each string in it, keys aside."""
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def escape_controls(text: str) -> str:
    """Escapes the characters that a terminal would obey. Tabs and line breaks stay."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def _known_secrets() -> set[str]:
    """The registered secrets, and the environment's. A path there only says where a secret is kept."""
    from_environment = {
        value
        for name, value in os.environ.copy().items()
        if len(value) >= _MIN_ENVIRONMENT_LENGTH and not value.startswith("/") and is_secret_name(name)
    }
    return {value for _, value in _registered.copy() if len(value) >= _MIN_REGISTERED_LENGTH} | from_environment
