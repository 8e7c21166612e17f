"""What a run says when it has had no worker for a while."""

from tilewright.cluster.pools.pool import Pool

WAITING_SECONDS = 15.0  # Before the wait is logged. Workers take a few seconds to start.


def waiting_message(pool: Pool, *, has_answered: bool) -> str:
    """Why no worker is ready. `has_answered` says that one has started, though it has not set up its stage."""
    if has_answered:
        return "Still starting up: the workers are setting up the steps."
    if pool.local_workers is not None:
        return "Still starting up: Ray and its workers are loading."
    # Ray does not tell a worker that is loading from one that has no room.
    return f"No worker is ready. Waiting for one to start up, on a {'GPU' if pool.gpu else 'CPU'} of the cluster."
