"""The chunk cache, against a model that goes chunk by chunk."""

import numpy as np
import pytest

from tilewright.tasks.chunkio.cache import ChunkCache


@pytest.mark.parametrize("seed", range(6))
def test_held_chunks_keep_their_slots_and_the_least_recently_used_go_first(seed):
    random, size = np.random.default_rng(seed), (12, 40)[seed % 2]
    cache, tiles = ChunkCache(np.zeros((size, 1))), []
    idle, contents = [], {}  # The cached chunks that no tile holds, oldest first; and the chunk in each slot.
    for _ in range(600):
        held = {number for numbers, _ in tiles for number in numbers.tolist()}
        numbers = random.choice(30, random.integers(1, 8), replace=False)
        assert cache.has_room(numbers) == (len(held | set(numbers.tolist())) <= size)
        if cache.has_room(numbers) and len(tiles) < 3:
            slots, new = cache.claim(numbers)
            missing = [number for number in numbers.tolist() if number not in held and number not in idle]
            assert cache.chunks["number"][new].tolist() == missing
            contents.update(zip(new.tolist(), missing, strict=True))
            tiles.append((numbers, slots))
            idle = [number for number in idle if number not in numbers]
            idle = idle[max(len(idle) + len(held | set(numbers.tolist())) - size, 0) :]
        else:
            numbers, slots = tiles.pop(random.integers(len(tiles)))
            cache.release(slots)
            idle += [number for number in numbers.tolist() if not any(number in others for others, _ in tiles)]
        for numbers, slots in tiles:
            assert [contents[slot] for slot in slots.tolist()] == numbers.tolist()


def test_a_chunk_that_failed_is_read_again_while_another_tile_still_has_its_error():
    cache, numbers = ChunkCache(np.zeros((3, 1))), np.array([5, 6])
    (first, _), (second, _) = cache.claim(numbers), cache.claim(numbers)
    cache.errors[int(first[1])] = error = OSError()
    cache.release(first)
    retry, new = cache.claim(numbers)
    assert cache.chunks["number"][new].tolist() == [6]
    assert (cache.first_error(second), cache.first_error(retry)) == (error, None)
    cache.release(second)
    assert cache.claim(np.array([6]))[0] == new and not cache.errors
