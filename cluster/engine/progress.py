"""How a run reports its progress."""


class Progress:
    """Receives the counts of a run as it goes. This base class ignores them."""

    def begin(self, name: str, done: int, total: int, object_bytes: float, noun: str) -> None:
        """A pass over a stage begins. It has `total` objects, each made from `object_bytes` of the source."""

    def advance(self, objects: int) -> None:
        """So many more objects have been computed. It is called often, with 0 too."""

    def skip(self, objects: int) -> None:
        """So many more objects are done without any work, so they must not raise the rate."""

    def end(self) -> None:
        """The run has no more counts to report. It may be called more than once."""
