// The checksum of a zstd frame's content: the low half of its XXH64, with a seed of 0. It follows bits.cuh.

constexpr Word PRIME_1 = 0x9E3779B185EBCA87ull, PRIME_2 = 0xC2B2AE3D27D4EB4Full, PRIME_3 = 0x165667B19E3779F9ull;
constexpr Word PRIME_4 = 0x85EBCA77C2B2AE63ull, PRIME_5 = 0x27D4EB2F165667C5ull;
constexpr unsigned STRIPE_BYTES = 32;  // A word for each of XXH64's four accumulators.

__device__ inline Word rotated(Word value, unsigned by) { return value << by | value >> (64 - by); }

__device__ inline Word accumulated(Word sum, Word word) { return rotated(sum + word * PRIME_2, 31) * PRIME_1; }

// Takes in the whole stripes. Each lane follows one accumulator, and loads for the lanes that share it.
__device__ inline Word hash_stripes(const Byte* bytes, unsigned stripes) {
    constexpr unsigned AT_ONCE = WARP / 4, AHEAD = 8;  // Stripes in one load of the warp, and loads in flight.
    const unsigned lane = threadIdx.x, own = lane % 4;
    Word sum = own == 0 ? PRIME_1 + PRIME_2 : own == 1 ? PRIME_2 : own == 2 ? 0 : 0 - PRIME_1;
    unsigned stripe = 0;
    for (; stripe + AHEAD * AT_ONCE <= stripes; stripe += AHEAD * AT_ONCE) {
        Word words[AHEAD];
#pragma unroll
        for (unsigned i = 0; i < AHEAD; i++) words[i] = load(bytes + STRIPE_BYTES * stripe + 8 * (WARP * i + lane));
#pragma unroll
        for (unsigned i = 0; i < AHEAD * AT_ONCE; i++)
            sum = accumulated(sum, __shfl_sync(ALL, words[i / AT_ONCE], i % AT_ONCE * 4 + own));
    }
    for (; stripe < stripes; stripe++) sum = accumulated(sum, load(bytes + STRIPE_BYTES * stripe + 8 * own));

    Word sums[4];
    for (unsigned i = 0; i < 4; i++) sums[i] = __shfl_sync(ALL, sum, i);
    Word hash = rotated(sums[0], 1) + rotated(sums[1], 7) + rotated(sums[2], 12) + rotated(sums[3], 18);
    for (const Word each : sums) hash = (hash ^ accumulated(0, each)) * PRIME_1 + PRIME_4;
    return hash;
}

// The checksum of `size` bytes, found by the whole warp.
__device__ unsigned content_checksum(const Byte* bytes, unsigned size) {
    Word hash = (size < STRIPE_BYTES ? PRIME_5 : hash_stripes(bytes, size / STRIPE_BYTES)) + size;
    unsigned at = size - size % STRIPE_BYTES;
    for (; at + 8 <= size; at += 8) hash = rotated(hash ^ accumulated(0, load(bytes + at)), 27) * PRIME_1 + PRIME_4;
    if (at + 4 <= size) {
        Word half = 0;
        for (unsigned i = 0; i < 4; i++) half |= (Word)bytes[at++] << 8 * i;
        hash = rotated(hash ^ half * PRIME_1, 23) * PRIME_2 + PRIME_3;
    }
    for (; at < size; at++) hash = rotated(hash ^ bytes[at] * PRIME_5, 11) * PRIME_1;
    hash = (hash ^ hash >> 33) * PRIME_2;
    hash = (hash ^ hash >> 29) * PRIME_3;
    return hash ^ hash >> 32;
}
