// Cuts a block into literals and matches, with one warp. It follows bits.cuh.
//
// Every lane tries its own position, against the previous pixel, row and plane and against a hash table.
// The round then takes all the matches that do not overlap.

constexpr unsigned HASH_BITS = 10;
constexpr unsigned NEIGHBOURS = 3, CANDIDATES = NEIGHBOURS + 1;  // The last candidate is the hash table's.
constexpr unsigned LANE_MATCH = WARP;  // The longest match that one lane finds. The warp extends it beyond that.

// One frame to write.
struct Frame {
    const Byte* from;
    Byte* to;
    long long size;
};

// The bytes of a frame from `start` to `stop`. A match may reach back into the frame's earlier blocks.
struct Block {
    const Byte* frame;
    unsigned start, stop;
};

// How far back the previous pixel, row and plane lie.
struct Strides {
    unsigned bytes[NEIGHBOURS];
};

// The block with this number among those of a batch, which has `per_frame` for each frame. Past its frame it is empty.
__device__ inline Block block_of(const Frame* frames, unsigned per_frame, unsigned number, unsigned block_bytes) {
    const Frame frame = frames[number / per_frame];
    const unsigned size = frame.size, start = min(number % per_frame * block_bytes, size);
    return {frame.from, start, min(start + block_bytes, size)};
}

// The sum of the lengths of the blocks before this one in its frame, found by the whole warp.
__device__ inline unsigned length_before(const unsigned* lengths, unsigned per_frame, unsigned number) {
    unsigned sum = 0;
    for (unsigned block = number - number % per_frame + threadIdx.x; block < number; block += WARP)
        sum += lengths[block];
    for (unsigned step = 1; step < WARP; step *= 2) sum += __shfl_xor_sync(ALL, sum, step);
    return sum;
}

// Copies bytes with the whole warp.
__device__ inline void warp_copy(Byte* to, const Byte* from, unsigned count) {
#pragma unroll 16
    for (unsigned i = threadIdx.x; i < count; i += WARP) to[i] = from[i];
}

// How many of the block's next 8 bytes from `at` repeat those that lie `back` before them.
__device__ inline unsigned repeated_bytes(const Block& block, unsigned at, unsigned back) {
    const Byte* here = block.frame + at;
    if (at + 8 <= block.stop) {
        const Word differs = load(here) ^ load(here - back);
        return differs ? (__ffsll(differs) - 1) / 8 : 8;
    }
    unsigned count = 0;
    while (at + count < block.stop && here[count] == *(here + count - back)) count++;
    return count;
}

// The length of a match, as far as one lane compares.
__device__ inline unsigned lane_match(const Block& block, unsigned at, unsigned back) {
    unsigned length = 0;
    if (back && back <= at)
        for (unsigned more = 8; more == 8 && length < LANE_MATCH; length += more)
            more = repeated_bytes(block, at + length, back);
    return length;
}

// A lane's bytes of this round and the next, and those of its neighbours. All lanes have the same offsets to these,
// so one vote compares a whole round. They are loaded together, since a warp's time is mostly that of its loads.
struct NeighbourBytes {
    static constexpr unsigned BEYOND = 256, BEFORE = 257;  // For bytes that cannot match: they equal no other.
    unsigned own[2], earlier[NEIGHBOURS][2];

    __device__ NeighbourBytes(const Block& block, unsigned at, const Strides& strides, unsigned max_offset) {
#pragma unroll
        for (unsigned round = 0; round < 2; round++, at += WARP) {
            own[round] = at < block.stop ? block.frame[at] : BEYOND;
#pragma unroll
            for (unsigned neighbour = 0; neighbour < NEIGHBOURS; neighbour++) {
                const unsigned back = strides.bytes[neighbour];
                const bool exists = back && back <= max_offset && back <= at && at < block.stop;
                earlier[neighbour][round] = exists ? block.frame[at - back] : BEFORE;
            }
        }
    }

    // The length of this lane's match with a neighbour, up to LANE_MATCH. The whole warp must call it.
    __device__ unsigned match(unsigned neighbour) const {
        const Word near = __ballot_sync(ALL, own[0] != earlier[neighbour][0]);
        const Word far = __ballot_sync(ALL, own[1] != earlier[neighbour][1]);
        const unsigned differing = (far << WARP | near) >> threadIdx.x;
        return differing ? __ffs(differing) - 1 : LANE_MATCH;
    }
};

// The length of a match, up to `most`, found by the whole warp.
__device__ inline unsigned warp_match(const Block& block, unsigned at, unsigned back, unsigned most) {
    for (unsigned length = 0; length < most; length += 8 * WARP) {
        const unsigned matched = repeated_bytes(block, at + length + 8 * threadIdx.x, back);
        if (const unsigned ended = __ballot_sync(ALL, matched < 8)) {
            const unsigned first = __ffs(ended) - 1;
            return min(length + 8 * first + __shfl_sync(ALL, matched, first), most);
        }
    }
    return most;
}

// How far back the block last had bytes with the hash of those at `at`, or 0. The table then holds this position.
__device__ inline unsigned look_up(unsigned* latest, const Block& block, unsigned at, unsigned hashed_bytes) {
    const bool inside = at + 8 <= block.stop;
    const Word hash = ((inside ? load(block.frame + at) : 0) << (64 - 8 * hashed_bytes)) * 0x9E3779B185EBCA87ull;
    // An entry has the position in the block, and below it 16 more bits of the hash, which spare most comparisons.
    const unsigned entry = (at - block.start) << 16 | (unsigned)(hash >> (48 - HASH_BITS)) & 0xffff;
    unsigned* slot = latest + (hash >> (64 - HASH_BITS));
    __syncwarp();
    const unsigned distance = entry - *slot;
    __syncwarp();
    if (inside) atomicMax(slot, entry);  // Not a plain store, whose winner could differ from run to run.
    return inside && !(distance & 0xffff) ? distance >> 16 : 0;
}

// Gives `parse` each match in turn, and after each round the lanes that have literals. `latest` is the hash table.
// Parse states MIN_MATCH, MAX_MATCH and MAX_OFFSET.
template <typename Parse>
__device__ void find_matches(const Block& block, const Strides strides, unsigned* latest, Parse& parse) {
    const unsigned lane = threadIdx.x;
    for (unsigned i = lane; i < 1 << HASH_BITS; i += WARP) latest[i] = 0;
    unsigned matched_to = block.start;  // The end of the last match.
    for (unsigned round = block.start; round < block.stop; round = max(round + WARP, matched_to)) {
        const unsigned at = round + lane;
        const NeighbourBytes neighbours(block, at, strides, Parse::MAX_OFFSET);
        const unsigned hashed = look_up(latest, block, at, Parse::MIN_MATCH);
        const unsigned hashed_length = hashed <= Parse::MAX_OFFSET ? lane_match(block, at, hashed) : 0;
        unsigned length = 0, back = 0, unfinished = 0;  // The last has a bit for each candidate that may be longer.
#pragma unroll
        for (unsigned candidate = 0; candidate < CANDIDATES; candidate++) {
            const unsigned offset = candidate < NEIGHBOURS ? strides.bytes[candidate] : hashed;
            const unsigned matched = candidate < NEIGHBOURS ? neighbours.match(candidate) : hashed_length;
            if (matched > length) length = matched, back = offset;
            unfinished |= (matched == LANE_MATCH) << candidate;
        }
        // A match is not taken if a longer one begins at the next byte.
        const unsigned next_length = __shfl_down_sync(ALL, length, 1);
        unsigned starts = __ballot_sync(ALL, length >= Parse::MIN_MATCH && next_length <= length);
        unsigned literals = __ballot_sync(ALL, at < block.stop);  // A bit for each lane that no match covers.
        while (starts) {
            const unsigned first = __ffs(starts) - 1, start = round + first;
            const unsigned packed = __shfl_sync(ALL, length | unfinished << 8, first);
            unsigned taken = packed & 0xff, offset = __shfl_sync(ALL, back, first);
            if (packed >> 8) {
                taken = 0;
#pragma unroll
                for (unsigned candidate = 0; candidate < CANDIDATES; candidate++) {
                    if (!(packed >> 8 >> candidate & 1)) continue;
                    const bool is_neighbour = candidate < NEIGHBOURS;
                    const unsigned other = is_neighbour ? strides.bytes[candidate] : __shfl_sync(ALL, hashed, first);
                    const unsigned most = Parse::MAX_MATCH - LANE_MATCH;
                    const unsigned whole = LANE_MATCH + warp_match(block, start + LANE_MATCH, other, most);
                    if (whole > taken) taken = whole, offset = other;
                }
            }
            parse.add_match(first, start - matched_to, taken, offset);
            matched_to = start + taken;
            const unsigned later = first + taken < WARP ? ALL << (first + taken) : 0;
            starts &= later;
            literals &= later | (1u << first) - 1;
        }
        parse.end_round(literals, block.frame + at);
    }
    __syncwarp();
}
