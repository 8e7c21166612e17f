// Copies between a box of values and the chunks that cover it, on the CPU. See boxes.py.

#include "native.h"

// One axis of a box.
typedef struct {
    int64_t length;
    int64_t stride;  // In bytes, within the box's own array.
    int64_t offset;  // Where the box begins in its first chunk.
    int64_t chunk;   // A chunk's length.
    int64_t count;   // Of the chunks that the box touches.
} Axis;

typedef struct {
    const Axis* axes;
    int64_t rank, itemsize;
    uint8_t* const* chunks;  // Their addresses, in C order. When gathering, null stands for one that is all fill.
    const uint8_t* fill;     // A row of a chunk, of fill values.
} Box;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Copies a row of a chunk. A call of `memcpy` costs more than a short row does.
static inline void copy(uint8_t* to, const uint8_t* from, int64_t bytes) {
    if (bytes < 16 || bytes > 64) {
        memcpy(to, from, bytes);
        return;
    }
    memcpy(to, from, 16);  // These overlap where the length is no multiple of 16.
    memcpy(to + bytes - 16, from + bytes - 16, 16);
    if (bytes <= 32) return;
    memcpy(to + 16, from + 16, 16);
    memcpy(to + bytes - 32, from + bytes - 32, 16);
}

// Fills the part of `values` that the axes from `depth` on span. `chunk` and `row` count along the axes before.
static void gather(const Box* box, int64_t depth, uint8_t* values, int64_t chunk, int64_t row) {
    const Axis* axis = box->axes + depth;
    chunk *= axis->count, row *= axis->chunk;
    for (int64_t done = 0, within = axis->offset, run; done < axis->length; done += run, within = 0, chunk++) {
        run = least(axis->chunk - within, axis->length - done);
        if (depth + 1 < box->rank) {
            for (int64_t i = 0; i < run; i++)
                gather(box, depth + 1, values + (done + i) * axis->stride, chunk, row + within + i);
        } else {
            const uint8_t* from = box->chunks[chunk] ? box->chunks[chunk] + (row + within) * box->itemsize : box->fill;
            copy(values + done * axis->stride, from, run * box->itemsize);
        }
    }
}

// Assembles a box, whose last axis must be contiguous, from its chunks.
void tw_gather(
    const Axis* axes, int64_t rank, int64_t itemsize, uint8_t** chunks, const uint8_t* fill, uint8_t* values
) {
    gather(&(Box){axes, rank, itemsize, chunks, fill}, 0, values, 0, 0);
}

// The inverse of `gather`, for whole chunks. Null `values` lie past the box's end, and are fill.
static void split(const Box* box, int64_t depth, const uint8_t* values, int64_t chunk, int64_t row, uint8_t* has_data) {
    const Axis* axis = box->axes + depth;
    chunk *= axis->count, row *= axis->chunk;
    for (int64_t done = 0; done < axis->length; done += axis->chunk, chunk++) {
        const int64_t run = values ? least(axis->chunk, axis->length - done) : 0;
        if (depth + 1 < box->rank) {
            for (int64_t i = 0; i < axis->chunk; i++)
                split(box, depth + 1, i < run ? values + (done + i) * axis->stride : NULL, chunk, row + i, has_data);
        } else {
            uint8_t* to = box->chunks[chunk] + row * box->itemsize;
            const int64_t bytes = run * box->itemsize;
            if (run) copy(to, values + done * axis->stride, bytes);
            if (run < axis->chunk) memcpy(to + bytes, box->fill, axis->chunk * box->itemsize - bytes);
            // By their bits, so that -0.0 is not 0.0, and NaN is itself.
            if (!has_data[chunk]) has_data[chunk] = memcmp(to, box->fill, bytes) != 0;
        }
    }
}

// Cuts a box, whose last axis must be contiguous, into chunks. Sets `has_data` for each that is not all fill.
void tw_split(
    const Axis* axes, int64_t rank, int64_t itemsize, uint8_t** chunks, const uint8_t* fill, const uint8_t* values,
    uint8_t* has_data
) {
    split(&(Box){axes, rank, itemsize, chunks, fill}, 0, values, 0, 0, has_data);
}
