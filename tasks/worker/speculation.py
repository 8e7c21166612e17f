"""A straggler's units are given to a second worker. Each of the two skips those that the other has recorded."""

from tilewright.storage.checkpoint.ledger import Ledger
from tilewright.tasks.worker.messages import Duplicate
from tilewright.tasks.worker.unit import Unit


class Speculation:
    """It asks the ledger, since word from the driver would come several tiles late."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._rivals: dict[int, Duplicate] = {}
        self._batches: set[str] = set()
        self._recorded: set[int] = set()

    def add(self, rival: Duplicate) -> None:
        self._rivals[rival.unit] = rival

    def have_recorded(self, unit: Unit) -> bool:
        """For the computing thread alone."""
        if (rival := self._rivals.get(unit.number)) is None:
            return False
        names = set(self._ledger.names(rival.staging)) - self._batches
        for records in self._ledger.read(names):
            self._recorded.update(records["number"].tolist())
        self._batches |= names
        return all(pending.writer.number in self._recorded for pending in unit.pending.values())
