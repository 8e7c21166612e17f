"""Builds HTML. Every string is escaped, unless it is markup that was made here."""

import html
import re
from collections.abc import Iterable
from importlib.resources import files

# Should escaping ever fail, the browser still runs no script and fetches nothing.
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_VOID_ELEMENTS = ("img", "meta")  # They have no closing tag.


class Html(str):
    """A string of markup, which is not escaped again. Any other string is text."""


def join_html(parts: Iterable[str]) -> Html:
    """Concatenates markup and text, and escapes the text."""
    return Html("".join(part if isinstance(part, Html) else html.escape(part) for part in parts))


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """An HTML element.

    An underscore in an attribute's name becomes a hyphen, or is dropped at the end: `http_equiv`, `class_`.
    """
    pairs = (f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"' for key, value in attributes.items())
    opening = f"<{name}{''.join(pairs)}>"
    if name in _VOID_ELEMENTS:
        return Html(opening)
    return Html(f"{opening}{join_html(children)}</{name}>")


def truncate(text: str, limit: int) -> str:
    """The first `limit` characters of a text, and how many more it has."""
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text) - limit:,} more characters)"


def note(text: str) -> Html:
    """A paragraph in small print."""
    return tag("p", text, class_="note")


def with_options(text: str) -> Html:
    """A sentence with its --options as code, which is not broken at their hyphens."""
    parts = re.split(r"(?<!\S)(--accept [a-z-]+|--[a-z-]+)", text)  # Every second one is an option.
    return join_html(tag("code", part) if number % 2 else part for number, part in enumerate(parts))


def state_badge(state: str) -> Html:
    """A job's state, on that state's colour."""
    return tag("span", state, class_=f"state {state}")


def document(title: str, *body: str) -> bytes:
    """A whole HTML file in UTF-8, with the style sheet in it."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Html(files("tilewright._report").joinpath("page.css").read_text())),
    )
    # A file's name need not be valid Unicode.
    return f"<!doctype html>\n{tag('html', head, tag('body', *body), lang='en')}\n".encode(errors="backslashreplace")
