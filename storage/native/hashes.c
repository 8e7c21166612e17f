// Hashes rows of integers. See hashes.py.

#include "native.h"

// One column of a table of 64-bit integers.
typedef struct {
    const uint8_t* start;
    int64_t stride;  // In bytes. It is 0 if all rows have one value.
} Column;

// Takes in each value of a row in turn, by one step of SplitMix64.
void tw_hash_rows(const Column* columns, int64_t width, uint64_t* hashes, int64_t count) {
    for (int64_t row = 0; row < count; row++) {
        uint64_t state = 0;
        for (const Column* column = columns; column < columns + width; column++) {
            state += load64(column->start + row * column->stride) + 0x9E3779B97F4A7C15;
            state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
            state = (state ^ state >> 27) * 0x94D049BB133111EB;
            state ^= state >> 31;
        }
        hashes[row] = state;
    }
}
