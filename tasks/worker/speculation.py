"""A straggler's units are given to a second worker. Each of the two skips those that the other has recorded."""

from tilewright.storage.checkpoint.ledger import Ledger
from tilewright.tasks.worker.messages import Duplicate
from tilewright.tasks.worker.unit import Unit


class Speculation:
    """Tracks the units that another worker has too, and whether that one has finished them.

    It asks the ledger, since word from the driver would come several tiles late.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._duplicates: dict[int, Duplicate] = {}  # By unit.
        self._batches_read: set[str] = set()  # The other workers' files of the ledger, by name.
        self._recorded: set[int] = set()  # The numbers of the stored objects that those files record.

    def add(self, duplicate: Duplicate) -> None:
        """Notes that another worker has a unit too."""
        self._duplicates[duplicate.unit] = duplicate

    def is_recorded_elsewhere(self, unit: Unit) -> bool:
        """Whether another worker has recorded all of the unit's stored objects. For the computing thread alone."""
        duplicate = self._duplicates.get(unit.number)
        if duplicate is None:
            return False
        new_batches = set(self._ledger.batch_names(duplicate.staging)) - self._batches_read
        for records in self._ledger.read(new_batches):
            self._recorded.update(records["number"].tolist())
        self._batches_read |= new_batches
        return self._recorded.issuperset(unit.records["number"].tolist())
