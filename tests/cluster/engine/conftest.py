import pytest


@pytest.fixture
def quick_retries():
    """The engine's own tests keep the real pauses between a tile's attempts."""
