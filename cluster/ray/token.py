"""Finds the token with which Ray's processes prove themselves to each other."""

import os
from pathlib import Path

from tilewright.core.errors import RefusedError

TOKEN_VARIABLE = "RAY_AUTH_TOKEN"
TOKEN_PATH_VARIABLE = "RAY_AUTH_TOKEN_PATH"
MODE_VARIABLE = "RAY_AUTH_MODE"


def find_token() -> tuple[str, str]:
    """The cluster's token, looked for as Ray does, and the variable or file that it came from. It may be empty."""
    if os.environ.get(MODE_VARIABLE, "").lower() == "disabled":
        return "", ""
    origin = TOKEN_VARIABLE
    token = os.environ.get(origin, "").strip()
    if not token:
        explicit_path = os.environ.get(TOKEN_PATH_VARIABLE)
        origin = explicit_path or os.path.expanduser("~/.ray/auth_token")
        try:
            token = Path(origin).read_text(errors="replace").strip()
        except OSError as error:
            if explicit_path:
                raise RefusedError(f"Cannot read {TOKEN_PATH_VARIABLE}, {explicit_path}: {error.strerror}.") from None
    if not (token.isascii() and token.isprintable()):  # http.client's own complaint would quote it.
        raise RefusedError(f"The token in {origin} is not one line of plain text. Copy it again.")
    return token, origin
