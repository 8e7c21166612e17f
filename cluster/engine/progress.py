"""How a run reports its progress."""


class Progress:
    """Receives the counts of a run as it goes. This base class ignores them."""

    def begin(self, name: str, done: int, total: int, object_bytes: float, noun: str) -> None:
        """Starts a pass over a stage of `total` stored objects, each made from `object_bytes` of the source."""

    def advance(self, objects: int) -> None:
        """Counts so many more stored objects as computed. It is called often, with 0 too."""

    def skip(self, objects: int) -> None:
        """Counts so many more stored objects as done without any work, so they must not raise the rate."""

    def end(self) -> None:
        """Ends the run's counts. It may be called more than once."""
