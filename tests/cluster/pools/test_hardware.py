"""Counting GPUs without CUDA."""

import pytest

from tilewright.cluster.pools import hardware


@pytest.mark.parametrize(
    ("visible", "count"), [("", 0), ("-1", 0), ("1,0", 2), ("GPU-5f3a", 1), ("2", 0), ("0,1,2,3", 2), ("0,5,1", 1)]
)
def test_gpus_are_counted_as_cuda_would_on_a_machine_with_two(visible, count, monkeypatch):
    monkeypatch.setattr(hardware, "_query_gpus", lambda field: ["0", "1"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert hardware.gpu_count() == count
