"""The errors that end one copy for trouble of its own. The job goes on, and a later copy may fare better."""

from tilewright.core.errors import FailedError, RefusedError, TilewrightError


class LocalError(TilewrightError):
    """Something is wrong with this copy's machine, or with its way to the driver or the store."""


class CannotTakePart(RefusedError, LocalError):
    """The copy lacks what it would need to work."""


class RayFailed(FailedError, LocalError):
    """Ray does not start or keep running on this machine."""
