// What the parts of the native library share. The machine must be little-endian.

#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

// One chunk or shard of a batch. It must match CHUNK in chunks.py.
typedef struct {
    int64_t number;          // Its position in its grid, in C order.
    int64_t offset, length;  // Where its bytes lie in the batch's buffer. The length is -1 if it has none.
    int64_t size;            // The version of its file, whose size is -1 if it is absent.
    uint64_t stamp, ctime;
    uint64_t checksum;  // The XXH3 of its bytes, or 0.
    int64_t served;     // 0 after any error. Python then tries it by itself, to retry or to name the cause.
} Chunk;

static inline uint32_t load32(const void* at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline uint64_t load64(const void* at) {
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

uint64_t tw_xxh3(const uint8_t* data, size_t size);
uint32_t tw_crc32c(const uint8_t* data, size_t size);

// Does the items of a job from `start` to `stop`.
typedef void (*Work)(const void* job, int64_t start, int64_t stop);
// Does `count` items in runs of `step`, on up to so many threads, of which the caller's is one.
void tw_in_parallel(Work work, const void* job, int64_t count, int64_t step, int64_t threads);
