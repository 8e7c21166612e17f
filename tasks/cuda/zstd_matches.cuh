// Cuts a block into zstd's literals and sequences, with one warp. It follows zstd_tables.cuh.
//
// Every lane tries its own position, against the previous pixel, row and plane and against a hash table.
// The round then takes all the matches that do not overlap.

constexpr unsigned HASH_BITS = 10, HASHED_BYTES = 5, MIN_MATCH = 5;
constexpr unsigned WARP = 32, ALL = ~0u;
constexpr unsigned CANDIDATES = 4;        // The three neighbours, and the hash table's.
constexpr unsigned LANE_MATCH = 32;       // The most that one lane compares. The warp extends a match beyond that.
constexpr unsigned WINDOW_BITS = 23;      // Decoders should take a window of this size (3.1.1.1.2).

// The bytes of a frame from `start` to `stop`. A match may reach back into the frame's earlier blocks.
struct Block {
    const Byte* frame;
    unsigned start, stop;
};

// How far back the previous pixel, row and plane lie.
struct Strides {
    unsigned bytes[CANDIDATES - 1];
};

// Literals to copy, and then a match.
struct Sequence {
    unsigned offset_value;  // 1 to 3 for a recent offset, or else the offset plus 3.
    unsigned short literal_count, match_excess;  // The match is longer than its excess by 3.
};

// What a block is cut into. Both lie in one buffer of twice its size, the sequences from the end down.
struct Parse {
    Byte* literals;
    Sequence* sequences_end;
    unsigned literal_count, sequence_count;

    __device__ Sequence& sequence(unsigned number) const { return *(sequences_end - 1 - number); }
};

// The last three offsets of this block (3.1.1.5). Those of earlier blocks are unknown here, so they are never used.
struct RecentOffsets {
    unsigned first = 0, second = 0, third = 0;

    // Takes note of a sequence's offset, and returns the value that stands for it.
    __device__ unsigned use(unsigned offset, bool has_literals) {
        if (has_literals && offset == first) return 1;
        const bool is_second = offset == second;
        const unsigned value = is_second ? 1 + has_literals : offset == third ? 2 + has_literals : offset + 3;
        if (!is_second) third = second;
        second = first, first = offset;
        return value;
    }
};

// Reads 8 bytes from any address, by aligned loads.
__device__ inline Word load(const Byte* at) {
    const unsigned shift = (Word)at % 8 * 8;
    const Word* aligned = (const Word*)(at - shift / 8);
    return shift ? aligned[0] >> shift | aligned[1] << (64 - shift) : aligned[0];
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

// The length of a match, found by the whole warp.
__device__ inline unsigned warp_match(const Block& block, unsigned at, unsigned back) {
    for (unsigned length = 0;; length += 8 * WARP) {
        const unsigned matched = repeated_bytes(block, at + length + 8 * threadIdx.x, back);
        if (const unsigned ended = __ballot_sync(ALL, matched < 8)) {
            const unsigned first = __ffs(ended) - 1;
            return length + 8 * first + __shfl_sync(ALL, matched, first);
        }
    }
}

// How far back the block last had bytes with the hash of those at `at`, or 0. The table then holds this position.
__device__ inline unsigned look_up(unsigned* latest, const Block& block, unsigned at) {
    const bool inside = at + 8 <= block.stop;
    const Word hash = ((inside ? load(block.frame + at) : 0) << (64 - 8 * HASHED_BYTES)) * 0x9E3779B185EBCA87ull;
    // An entry has the position in the block, and below it 16 more bits of the hash, which spare most comparisons.
    const unsigned entry = (at - block.start) << 16 | (unsigned)(hash >> (48 - HASH_BITS)) & 0xffff;
    unsigned* slot = latest + (hash >> (64 - HASH_BITS));
    __syncwarp();
    const unsigned distance = entry - *slot;
    __syncwarp();
    if (inside) atomicMax(slot, entry);  // Not a plain store, whose winner could differ from run to run.
    return inside && !(distance & 0xffff) ? distance >> 16 : 0;
}

// Fills in `parse`. `latest` is the warp's hash table.
__device__ void find_matches(const Block& block, const Strides& strides, unsigned* latest, Parse& parse) {
    const unsigned lane = threadIdx.x;
    for (unsigned i = lane; i < 1 << HASH_BITS; i += WARP) latest[i] = 0;
    RecentOffsets recent;
    unsigned matched_to = block.start;  // The end of the last match.
    for (unsigned round = block.start; round < block.stop; round = max(round + WARP, matched_to)) {
        const unsigned at = round + lane, hashed = look_up(latest, block, at);
        unsigned length = 0, back = 0, unfinished = 0;  // The last has a bit for each candidate that may be longer.
#pragma unroll
        for (unsigned candidate = 0; candidate < CANDIDATES; candidate++) {
            const unsigned offset = candidate < CANDIDATES - 1 ? strides.bytes[candidate] : hashed;
            const unsigned matched = lane_match(block, at, offset);
            if (matched > length) length = matched, back = offset;
            unfinished |= (matched == LANE_MATCH) << candidate;
        }
        // A match is not taken if a longer one begins at the next byte.
        const unsigned next_length = __shfl_down_sync(ALL, length, 1);
        unsigned starts = __ballot_sync(ALL, length >= MIN_MATCH && next_length <= length);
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
                    const bool is_neighbour = candidate < CANDIDATES - 1;
                    const unsigned other = is_neighbour ? strides.bytes[candidate] : __shfl_sync(ALL, hashed, first);
                    const unsigned whole = LANE_MATCH + warp_match(block, start + LANE_MATCH, other);
                    if (whole > taken) taken = whole, offset = other;
                }
            }
            const unsigned value = recent.use(offset, start > matched_to);
            if (lane == 0)
                parse.sequence(parse.sequence_count) = {
                    value, (unsigned short)(start - matched_to), (unsigned short)(taken - 3)};
            parse.sequence_count++;
            matched_to = start + taken;
            const unsigned later = first + taken < WARP ? ALL << (first + taken) : 0;
            starts &= later;
            literals &= later | (1u << first) - 1;
        }
        if (literals >> lane & 1)
            parse.literals[parse.literal_count + __popc(literals & (1u << lane) - 1)] = block.frame[at];
        parse.literal_count += __popc(literals);
    }
    __syncwarp();
}
