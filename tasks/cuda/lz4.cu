// Writes standard LZ4 blocks, one for each warp.
//
// Filtered images are full of short matches. nvCOMP takes one in each round trip to memory; here every lane of
// the warp tries its own position, and the round then takes all that do not overlap.

typedef unsigned char Byte;
typedef unsigned long long Word;

constexpr unsigned WARP = 32, ALL = ~0u, HASH_BITS = 10, HASHED_BYTES = 6;
constexpr unsigned MIN_MATCH = 4, MAX_OFFSET = 65535, LAST_LITERALS = 5;  // The format's rules.

// One block to compress, with the place for its result.
struct Block {
    const Byte* from;
    Byte* to;
    long long size;
};

// Reads 8 bytes from any address, by aligned loads.
__device__ Word load(const Byte* at) {
    const unsigned shift = (Word)at % 8 * 8;
    const Word* aligned = (const Word*)(at - shift / 8);
    return shift ? aligned[0] >> shift | aligned[1] << (64 - shift) : aligned[0];
}

// How many of the 8 bytes at `at` repeat those that lie `back` before them. None, too near the block's end.
__device__ unsigned match_length(const Block& block, unsigned at, unsigned back) {
    if (at + 8 + LAST_LITERALS > block.size) return 0;
    const Word differs = load(block.from + at) ^ load(block.from + at - back);
    return differs ? (__ffsll(differs) - 1) / 8 : 8;
}

// The length of the rest of a match from `at` on, found by the whole warp.
__device__ unsigned extend_match(const Block& block, unsigned at, unsigned back) {
    for (unsigned length = 0;; length += 8 * WARP) {
        const unsigned matched = match_length(block, at + length + 8 * threadIdx.x, back);
        if (const unsigned ended = __ballot_sync(ALL, matched < 8)) {
            const unsigned first = __ffs(ended) - 1;
            return length + 8 * first + __shfl_sync(ALL, matched, first);
        }
    }
}

// Writes what a token's four bits cannot hold of a length. Returns the end of what it wrote.
__device__ Byte* put_excess(Byte* out, unsigned length) {
    if (length < 15) return out;
    const unsigned full = (length - 15) / 255;
    for (unsigned i = threadIdx.x; i <= full; i += WARP) out[i] = i < full ? 255 : (length - 15) % 255;
    return out + full + 1;
}

// Writes a sequence up to its match's offset: the token and the literals. Returns the end of what it wrote.
__device__ Byte* put_literals(Byte* out, const Byte* literals, unsigned count, unsigned match) {
    if (threadIdx.x == 0) *out = min(count, 15u) << 4 | min(match, 15u);
    out = put_excess(out + 1, count);
    for (unsigned i = threadIdx.x; i < count; i += WARP) out[i] = literals[i];
    return out + count;
}

// Compresses one block with each warp, and stores its compressed length.
extern "C" __global__ void compress(const Block* blocks, long long* lengths) {
    __shared__ unsigned latest[1 << HASH_BITS];  // For each hash, the last position that had it.
    const Block block = blocks[blockIdx.x];
    const unsigned lane = threadIdx.x, size = block.size;
    for (unsigned i = lane; i < 1 << HASH_BITS; i += WARP) latest[i] = 0;
    Byte* out = block.to;
    unsigned written = 0;  // How many bytes of the input the output covers so far.
    for (unsigned round = 0; round < size; round = max(round + WARP, written)) {
        const unsigned at = round + lane;
        const bool inside = at && at + 8 <= size;
        const Word word = inside ? load(block.from + at) : 0;
        unsigned* slot = latest + ((word << (64 - 8 * HASHED_BYTES)) * 0x9E3779B185EBCA87ull >> (64 - HASH_BITS));
        __syncwarp();
        const unsigned back = inside && word == load(block.from + at - 1) ? 1 : at - *slot;
        __syncwarp();
        if (inside) atomicMax(slot, at);  // Not a plain store, whose winner could differ from run to run.

        unsigned matched = 0;
        if (inside && back <= MAX_OFFSET)
            for (unsigned more = 8; more == 8 && matched < WARP; matched += more)
                more = match_length(block, at + matched, back);
        for (unsigned found = __ballot_sync(ALL, matched >= MIN_MATCH); found;) {
            const unsigned first = __ffs(found) - 1, start = round + first, offset = __shfl_sync(ALL, back, first);
            unsigned length = __shfl_sync(ALL, matched, first);
            if (length == WARP) length += extend_match(block, start + length, offset);
            out = put_literals(out, block.from + written, start - written, length - MIN_MATCH);
            if (lane < 2) out[lane] = offset >> 8 * lane;
            out = put_excess(out + 2, length - MIN_MATCH);
            written = start + length;
            found = first + length < WARP ? found & ALL << (first + length) : 0;
        }
    }
    out = put_literals(out, block.from + written, size - written, 0);
    if (lane == 0) lengths[blockIdx.x] = out - block.to;
}
