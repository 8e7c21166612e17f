// What the parts of the native library share. The machine must be little-endian.

#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { BLOSC_HEADER_BYTES = 16 };
static const uint32_t ZSTD_MAGIC = 0xFD2FB528;

// One chunk or shard of a batch. It must match CHUNK in chunks.py.
typedef struct {
    int64_t number;          // Its position in its grid, in C order.
    int64_t offset, length;  // Where its bytes lie in the batch's buffer. The length is -1 if it has none.
    int64_t size;            // The version of its file, whose size is -1 if it is absent.
    uint64_t stamp, ctime;
    uint64_t checksum;  // The XXH3 of its bytes, or 0.
    int64_t served;     // 0 after any error. Python then tries it by itself, to retry or to name the cause.
} Chunk;

// How the paths of an array's chunks are made: the prefix, and then the indices between separators.
typedef struct {
    const char* prefix;
    int64_t root_length;  // So much of the prefix is the store's own folder.
    const int64_t* grid;
    int64_t rank;
    char separator;
} Keys;

// What is found of one chunk. It must match FRAME in frames.py.
typedef struct {
    int64_t is_sound;
    int64_t typesize, blocksize, bits;  // Blosc's shuffle, with a type size of 0 for none.
    int64_t checksum;                   // What it states of its content, or -1.
} Frame;

// A part of a chunk that is compressed by itself. It must match STREAM in frames.py.
typedef struct {
    int64_t chunk;           // Its chunk's place in the batch.
    int64_t offset, length;  // Where it lies in the buffer.
    int64_t start, size;     // Where its content lies in the chunk.
    int64_t codec;
} Stream;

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

// The XXH3 of a buffer, part way. It advances over the buffer's first bytes, and ends once their number is known.
typedef struct {
    const uint8_t* data;
    size_t done;
    uint64_t accumulators[8];
} Xxh3;

Xxh3 tw_xxh3_begin(const uint8_t* data);
void tw_xxh3_advance(Xxh3* hash, size_t available);
uint64_t tw_xxh3_end(Xxh3* hash, size_t size);
uint64_t tw_xxh3(const uint8_t* data, size_t size);
uint32_t tw_crc32c(const uint8_t* data, size_t size);

// Reads chunks of a source into a buffer of `room` bytes, and returns how many are used.
typedef int64_t (*Read)(const void* source, Chunk* chunks, int64_t count, uint8_t* buffer, int64_t room);
int64_t tw_walk_frames(
    const Chunk* chunks, int64_t count, uint8_t* buffer, int64_t codec, int64_t has_crc32c, int64_t size, Frame* frames,
    Stream* streams, int64_t room
);
void tw_commit_files(
    const Keys* keys, Chunk* chunks, int64_t count, const uint8_t* data, const char* staging, const char* token
);

// Does the items of a job from `start` to `stop`.
typedef void (*Work)(const void* job, int64_t start, int64_t stop);
// Does `count` items in runs of `step`, on up to so many threads, of which the caller's is one.
void tw_in_parallel(Work work, const void* job, int64_t count, int64_t step, int64_t threads);
