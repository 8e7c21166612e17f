"""Keeps secrets out of whatever is stored or shown, and control characters out of terminals."""

import functools
import hashlib
import os
import re
from collections.abc import Callable
from typing import Any

HIDDEN = "***"

_SECRET_WORDS = {"key", "token", "password", "secret", "credential", "auth"}
_SECRET_WORDS |= {"apikey", "passwd", "authorization"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

# Each pattern has two groups: what introduces a secret, and the secret.
_URL_PARTS = re.compile(r"(://[^?]*\?)(.+)", re.DOTALL), re.compile(r"(://)([^/?]+)(?=@)")
# Not a valid URL, but it gets typed.
_PASSWORD_WITH_SLASH = re.compile(r"(://)([^/?:@\s]{0,200}:(?!\d+/)[^?@\s]{0,200})(?=@)")
_IN_PROSE = (
    _PASSWORD_WITH_SLASH,
    re.compile(r"(://[^?\s]{0,2000}\?)([^\s'\"<>]+)"),
    re.compile(r"(://)([^/?\s]{1,2000})(?=@)"),
    re.compile(r"((?<![^\s'\"])/[^?\s]{0,2000}\?)([\w.%-]+=[^\s'\"<>]*)"),  # A URL's path, as urllib3 quotes it.
    re.compile(r"(\b(?:Bearer|Authorization: \w+) )([\w.~+/=-]{8,})"),
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)(=|["']: ?(?=["']))(?=("[^"\n]*"|'[^'\n]*'|[^\s,;&)}\]'"]+))""")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_SHORTEST_CONCEALED = 4  # A shorter one would blank parts of every message.
_SHORTEST_IN_ENVIRONMENT = 12  # Settings such as AUTH_MODE=token are shorter, and no secrets.
_SETTING = re.compile(r"[-+]?\d{1,5}(\.\d+)?|true|false|none|\.{3,4}", re.IGNORECASE)  # As in max_tokens=512.
_concealed: set[tuple[str, str]] = set()  # Names and values.


def is_secret_name(name: str) -> bool:
    """Whether a parameter or variable has a word such as "key" or "token" in its name."""
    return any(word.lower().removesuffix("s") in _SECRET_WORDS for word in _WORD.findall(name))


def is_secret(name: str, value: object) -> bool:
    """Whether a value counts as a secret by its name: text does, and a long number, which may be typed as one."""
    return is_secret_name(name) and (
        isinstance(value, str) or (type(value) is int and not _SETTING.fullmatch(str(value)))
    )


def conceal(name: str, value: str) -> None:
    """Has this process blank a parameter's value from now on, wherever it shows."""
    _concealed.add((name, value))


def redact(text: str) -> str:
    """Blanks the secrets in a message: logins and queries of URLs, values with a secret's name, and known values."""
    for secret in sorted(_known_secrets(), key=len, reverse=True):
        for spelling in {secret, repr(secret)[1:-1]}:
            if spelling in text:
                text = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", HIDDEN, text)
    return redact_by_form(text)


def redact_by_form(text: str) -> str:
    """The part of `redact` that goes by the text alone, and so is the same in every process."""
    for pattern in _IN_PROSE:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    for found in reversed(list(_ASSIGNMENT.finditer(text))):
        if is_secret_name(found[1]) and not _SETTING.fullmatch(found[3]):
            text = text[: found.start(3)] + HIDDEN + text[found.end(3) :]
    return text


def redact_word(word: str) -> str:
    """Blanks the secrets in one word of a command, or in a location. The rest stays as typed, so that it runs again."""
    typed = word.partition("=")[2]
    word = cover_url(_PASSWORD_WITH_SLASH.sub(rf"\1{HIDDEN}", word), lambda secret: HIDDEN)
    name, _, value = word.partition("=")
    if not value or name.startswith("-") or not (parameter := name.replace("-", "_")).isidentifier():
        return word
    if (is_secret_name(name) and not _SETTING.fullmatch(value)) or (parameter, typed) in _concealed:
        return f"{name}={HIDDEN}"
    return f"{name}={redact_by_form(value)}"


def has_blanked_part(text: str) -> bool:
    """Whether a text has stars just where a secret would be blanked, as when it is copied from `status`."""
    restored = text.replace(HIDDEN, "a-long-secret")
    return restored != text and redact_by_form(restored) == text


def cover_url(text: str, cover: Callable[[str], str]) -> str:
    """Replaces the login and the query of a text that holds one URL."""
    for pattern in _URL_PARTS:
        text = pattern.sub(lambda found: found[1] + cover(found[2]), text)
    return text


@functools.lru_cache(256)
def salted_hash(secret: str, salt: str) -> str:
    """Stands for a secret where a change must still show. It is slow to compute, so that guessing is too."""
    return HIDDEN + hashlib.scrypt(ascii(secret).encode(), salt=salt.encode(), n=1 << 14, r=8, p=1, dklen=12).hex()


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A JSON value with a change applied to each text in it."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey. Tabs and line breaks stay."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _known_secrets() -> set[str]:
    """Those that were concealed, and the environment's. A path there only says where a secret is kept."""
    from_environment = {
        value
        for name, value in os.environ.copy().items()
        if len(value) >= _SHORTEST_IN_ENVIRONMENT and not value.startswith("/") and is_secret_name(name)
    }
    return {value for _, value in _concealed.copy() if len(value) >= _SHORTEST_CONCEALED} | from_environment
