"""Builds HTML such that text is escaped unless it was made here."""

import html
from collections.abc import Iterable
from importlib.resources import files

# Should escaping ever fail, the browser still runs no script and fetches nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_VOID = ("img", "meta")


class Html(str):
    """Markup. Any other string is text."""


def joined(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(part) for part in parts))


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """An underscore in an attribute's name is a hyphen, or nothing at the end: `class_`, `http_equiv`."""
    pairs = (f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"' for key, value in attributes.items())
    opening = f"<{name}{''.join(pairs)}>"
    return Html(opening if name in _VOID else f"{opening}{joined(children)}</{name}>")


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def page(title: str, *body: str) -> bytes:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Html(files("tilewright._report").joinpath("page.css").read_text())),
    )
    # A file's name need not be valid Unicode.
    return f"<!doctype html>\n{tag('html', head, tag('body', *body), lang='en')}\n".encode(errors="backslashreplace")
