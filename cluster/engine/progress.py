"""How the engine reports its progress."""

from typing import Protocol


class Progress(Protocol):
    def say(self, text: str) -> None: ...

    def begin(self, name: str, done: int, total: int, object_bytes: float, noun: str) -> None:
        """A pass over a stage begins."""

    def advance(self, objects: int) -> None:
        """Called often, with 0 too."""
