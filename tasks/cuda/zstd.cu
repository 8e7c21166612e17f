// Writes standard zstd frames, from RFC 8878, whose section numbers the comments give.
//
// One warp compresses each block. A block has its own tables and uses no offset of an earlier one, so all the blocks of
// a frame are compressed at once. A second kernel joins them. The result depends on nothing but the input.

#include "bits.cuh"
#include "huffman.cuh"
#include "matches.cuh"
#include "zstd_tables.cuh"
#include "zstd_checksum.cuh"

constexpr unsigned BLOCK_BYTES = 1 << 16;  // Must equal that in lz_encoders.py.
constexpr unsigned WINDOW_BITS = 23;       // Decoders should take a window of this size (3.1.1.1.2).
constexpr unsigned BLOCK_HEADER_BYTES = 3;
constexpr unsigned MIN_HUFFMAN_LITERALS = 64;  // Fewer would not pay for the code's description.
enum Kind { RAW, REPEATED, COMPRESSED };       // Of a block, a literals section and a table alike.
enum Field { LITERAL_COUNT, OFFSET, MATCH_LENGTH, FIELDS };  // Of a sequence, in the order of their tables.

// Literals to copy, and then a match.
struct Sequence {
    unsigned offset_value;  // 1 to 3 for a recent offset, or else the offset plus 3.
    unsigned short literal_count, match_excess;  // The match is longer than its excess by 3.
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

// What a block is cut into. Both lie in one buffer of twice its size, the sequences from the end down.
struct Parse {
    static constexpr unsigned MIN_MATCH = 5, MAX_MATCH = BLOCK_BYTES, MAX_OFFSET = (1 << WINDOW_BITS) - 1;

    Byte* literals;
    Sequence* sequences_end;
    unsigned literal_count = 0, sequence_count = 0;
    RecentOffsets recent;

    __device__ Sequence& sequence(unsigned number) const { return *(sequences_end - 1 - number); }

    __device__ void add_match(unsigned lane, unsigned literals_before, unsigned length, unsigned offset) {
        const unsigned value = recent.use(offset, literals_before);
        if (threadIdx.x == lane)
            sequence(sequence_count) = {value, (unsigned short)literals_before, (unsigned short)(length - 3)};
        sequence_count++;
    }

    __device__ void end_round(unsigned lanes, const Byte* own) {
        if (lanes >> threadIdx.x & 1) literals[literal_count + __popc(lanes & (1u << threadIdx.x) - 1)] = *own;
        literal_count += __popc(lanes);
    }
};

struct LiteralMemory {
    LiteralCode code;
    FseTable weights;
    Description description;
};

struct SequenceMemory {
    unsigned counts[FIELDS][FSE_SYMBOLS];
    FseTable tables[FIELDS];
    Description descriptions[FIELDS];
    FseTable::Step steps[WARP][FIELDS];       // To the symbols of 32 sequences.
    unsigned short state_bits[WARP][FIELDS];  // What those steps give: a count, and below it the value.
};

// A warp's shared memory, which serves one phase after another.
union Memory {
    unsigned latest[1 << HASH_BITS];
    LiteralMemory literals;
    SequenceMemory sequences;
};

// Counts the literals, and sorts the bytes by that. Returns how many bytes occur.
__device__ unsigned count_literals(const Parse& parse, LiteralMemory& memory) {
    memory.code.clear();
#pragma unroll 8
    for (unsigned i = threadIdx.x; i < parse.literal_count; i += WARP)
        atomicAdd(memory.code.counts + parse.literals[i], 1);
    return memory.code.sort();
}

// Builds the literals' Huffman code. Returns whether it makes them shorter.
__device__ bool build_code(const Parse& parse, unsigned distinct, LiteralMemory& memory) {
    bool pays = false;
    if (threadIdx.x == 0) {
        memory.code.build(distinct);
        unsigned bits = 0;
        for (unsigned byte = 0; byte < 256; byte++) bits += memory.code.counts[byte] * memory.code.lengths[byte];
        constexpr unsigned overhead = 6 + 4 + 2;  // The streams' sizes and ends, and a longer header.
        pays = memory.code.describe(memory.description, memory.weights) &&
               bits / 8 + memory.description.size() + overhead < parse.literal_count;
    }
    __syncwarp();
    return __ballot_sync(ALL, pays);
}

// Writes one Huffman stream. Its last literal comes first, since it is read backwards.
__device__ void put_stream(WarpWriter& writer, const Byte* literals, int count, const LiteralCode& code) {
    for (int left = count; left > 0; left -= 8 * WARP) {
        const int last = left - 1 - 8 * (int)threadIdx.x;
        Bits halves[2] = {};
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (i <= last) halves[i / 4] = halves[i / 4].then(code.code_of(literals[last - i]));
        writer.put(halves[0], halves[1]);
    }
    writer.end_stream();
}

// Writes the literals section (3.1.1.3.1). For a compressed one it leaves its header and its jump table to `patches`.
__device__ void put_literals(WarpWriter& writer, const Parse& parse, LiteralMemory& memory, Patch* patches) {
    const unsigned count = parse.literal_count, distinct = count_literals(parse, memory);
    if (distinct < 2 || count < MIN_HUFFMAN_LITERALS || !build_code(parse, distinct, memory)) {
        const Bits kind = {Word(distinct == 1 ? REPEATED : RAW), 2};
        if (count < 32) writer.put_once(kind.then({0, 1}).then({count, 5}));
        else if (count < 4096) writer.put_once(kind.then({1, 2}).then({count, 12}));
        else writer.put_once(kind.then({3, 2}).then({count, 20}));
        return writer.put_bytes(parse.literals, distinct == 1 ? 1 : count);
    }
    const unsigned format = count < 1 << 10 ? 1 : count < 1 << 14 ? 2 : 3, size_bits = 6 + 4 * format;
    patches[0].position = writer.size();
    writer.put_once({0, 4 + 2 * size_bits});
    const unsigned start = writer.size(), quarter = (count + 3) / 4;
    writer.put_bytes(memory.description.bytes, memory.description.size());
    patches[1].position = writer.size();
    writer.put_once({0, 48});
    for (unsigned stream = 0; stream < 4; stream++) {
        const unsigned before = writer.size();
        put_stream(writer, parse.literals + stream * quarter, min(quarter, count - stream * quarter), memory.code);
        if (stream < 3) patches[1].bits = patches[1].bits.then({writer.size() - before, 16});
    }
    const Bits sizes = Bits{count, size_bits}.then({writer.size() - start, size_bits});
    patches[0].bits = Bits{COMPRESSED | format << 2, 4}.then(sizes);
}

struct CodedSequence {
    Coded fields[FIELDS];
};

__device__ inline CodedSequence coded(const Sequence sequence) {
    return {{
        coded_literal_count(sequence.literal_count),
        coded_offset(sequence.offset_value),
        coded_match_length(sequence.match_excess + 3),
    }};
}

// Builds the three tables of the sequences, a lane for each, and writes them after their modes (3.1.1.3.2.1).
__device__ void put_tables(WarpWriter& writer, const Parse& parse, SequenceMemory& memory) {
    const unsigned lane = threadIdx.x;
    for (unsigned field = 0; field < FIELDS; field++)
        for (unsigned symbol = lane; symbol < FSE_SYMBOLS; symbol += WARP) memory.counts[field][symbol] = 0;
    __syncwarp();
    for (unsigned number = lane; number < parse.sequence_count; number += WARP) {
        const CodedSequence sequence = coded(parse.sequence(number));
        for (unsigned field = 0; field < FIELDS; field++)
            atomicAdd(&memory.counts[field][sequence.fields[field].symbol], 1);
    }
    __syncwarp();
    if (lane < FIELDS) {
        memory.tables[lane].build(memory.counts[lane], parse.sequence_count, MAX_ACCURACY);
        memory.descriptions[lane].bit_count = 0;
        memory.tables[lane].describe(memory.descriptions[lane]);
    }
    __syncwarp();
    unsigned modes = 0;
    for (const FseTable& table : memory.tables) modes = (modes | (table.accuracy ? COMPRESSED : REPEATED)) << 2;
    writer.put_once({modes, 8});
    for (const Description& description : memory.descriptions) writer.put_bytes(description.bytes, description.size());
}

// Writes the sequences section (3.1.1.3.2). The last sequence comes first, since the stream is read backwards.
__device__ void put_sequences(WarpWriter& writer, const Parse& parse, SequenceMemory& memory) {
    const unsigned lane = threadIdx.x, count = parse.sequence_count;
    writer.put_once(count < 128 ? Bits{count, 8} : Bits{128 + (count >> 8), 8}.then({count & 255, 8}));
    if (!count) return;
    put_tables(writer, parse, memory);
    unsigned state = 0;  // Each of the first three lanes follows the state of one field.
    for (unsigned done = 0; done < count; done += WARP) {
        const unsigned batch = min(count - done, WARP);
        const CodedSequence own = coded(parse.sequence(lane < batch ? count - 1 - done - lane : 0));
        for (unsigned field = 0; field < FIELDS; field++)
            memory.steps[lane][field] = memory.tables[field].step_to(own.fields[field].symbol);
        __syncwarp();
        if (lane < FIELDS) {
            const FseTable& table = memory.tables[lane];
            // The block's last sequence only sets the state, so the first batch's loop begins at 1.
            if (!done) state = table.last_state(memory.steps[0][lane]), memory.state_bits[0][lane] = 0;
#pragma unroll 8
            for (unsigned i = !done; i < batch; i++) {
                const Bits bits = table.step_back(state, memory.steps[i][lane]);
                memory.state_bits[i][lane] = bits.count << 8 | bits.value;
            }
        }
        __syncwarp();
        const auto state_bits = [&](Field field) {
            return Bits{memory.state_bits[lane][field] & 255u, (unsigned)memory.state_bits[lane][field] >> 8};
        };
        const auto extra = [&](Field field) { return own.fields[field].extra; };
        Bits states = {0, 0}, extras = {0, 0};
        if (lane < batch) {
            states = state_bits(OFFSET).then(state_bits(MATCH_LENGTH)).then(state_bits(LITERAL_COUNT));
            extras = extra(LITERAL_COUNT).then(extra(MATCH_LENGTH)).then(extra(OFFSET));
        }
        writer.put(states, extras);
    }
    Bits openings = {0, 0};
    for (unsigned field = FIELDS; field--;)
        openings = openings.then(memory.tables[field].opening(__shfl_sync(ALL, state, field)));
    writer.put_once(openings);
    writer.end_stream();
}

// Compresses a block into `out`, which has room for its own size. Returns the length, or that size if it is no less.
__device__ unsigned compress_block(const Block& block, const Strides strides, Parse parse, Byte* out) {
    __shared__ Memory memory;
    __shared__ unsigned staged[WarpWriter::STAGED_WORDS];
    const unsigned size = block.stop - block.start;
    for (unsigned i = threadIdx.x; i < WarpWriter::STAGED_WORDS; i += WARP) staged[i] = 0;
    find_matches(block, strides, memory.latest, parse);
    WarpWriter writer = {staged, (unsigned*)out, (size + 3) / 4, 0};
    Patch patches[2] = {};
    put_literals(writer, parse, memory.literals, patches);
    put_sequences(writer, parse, memory.sequences);
    if (writer.size() >= size) return size;
    if (threadIdx.x == 0)
        for (const Patch& patch : patches) patch.apply(out);
    return writer.size();
}

// Compresses `count` blocks into their slots of `pitch` bytes, and stores their lengths. A block of one repeated byte
// has the length 1, one that stays as it is has its own size, and the slots of both go unused.
// Each warp has twice the pitch of `work`.
extern "C" __global__ void __launch_bounds__(WARP, 32) compress(
    const Frame* frames, unsigned per_frame, unsigned pitch, Byte* slots, unsigned* lengths, unsigned count,
    const Strides* strides, Byte* work
) {
    Byte* own_work = work + 2ull * pitch * blockIdx.x;
    const Parse empty = {own_work, (Sequence*)(own_work + 2 * pitch)};
    for (unsigned number = blockIdx.x; number < count; number += gridDim.x) {
        const Block block = block_of(frames, per_frame, number, BLOCK_BYTES);
        unsigned length = min(block.stop - block.start, 1u);
        if (length && block.start + 1 + warp_match(block, block.start + 1, 1, BLOCK_BYTES) < block.stop)
            length = compress_block(block, *strides, empty, slots + (Word)pitch * number);
        if (threadIdx.x == 0) lengths[number] = length;
    }
}

// Stores the checksum of each frame's content.
extern "C" __global__ void __launch_bounds__(WARP) checksum(const Frame* frames, unsigned* checksums) {
    const unsigned found = content_checksum(frames[blockIdx.x].from, frames[blockIdx.x].size);
    if (threadIdx.x == 0) checksums[blockIdx.x] = found;
}

// Puts each block into its frame, behind its header (3.1.1.2), and stores the frames' lengths.
// `checksums` is null for frames that have none.
extern "C" __global__ void __launch_bounds__(WARP) assemble(
    const Frame* frames, unsigned per_frame, unsigned pitch, const Byte* slots, const unsigned* lengths,
    const unsigned* checksums, long long* frame_lengths
) {
    const unsigned lane = threadIdx.x, number = blockIdx.x, length = lengths[number];
    if (!length) return;
    const Frame frame = frames[number / per_frame];
    const Block block = block_of(frames, per_frame, number, BLOCK_BYTES);
    const unsigned size = block.stop - block.start;

    // The frame's header (3.1.1.1) has its size in four bytes, and a window if it is not its own.
    const bool has_window = frame.size > 1 << WINDOW_BITS;
    Bits header = {2u << 6 | !has_window << 5 | !!checksums << 2, 8};
    if (has_window) header = header.then({(WINDOW_BITS - 10) << 3, 8});
    header = header.then({(Word)frame.size, 32});
    const unsigned headers = 4 + header.count / 8 + number % per_frame * BLOCK_HEADER_BYTES;
    const unsigned position = headers + length_before(lengths, per_frame, number);

    const Kind kind = length == size ? RAW : length == 1 ? REPEATED : COMPRESSED;
    const bool is_last = block.stop == frame.size;
    if (lane == 0) {
        if (!block.start) Patch{0, {0xFD2FB528, 32}}.apply(frame.to), Patch{4, header}.apply(frame.to);
        Patch{position, {is_last | kind << 1 | (kind == REPEATED ? size : length) << 3, 24}}.apply(frame.to);
        if (is_last) {
            const unsigned end = position + BLOCK_HEADER_BYTES + length;
            if (checksums) Patch{end, {checksums[number / per_frame], 32}}.apply(frame.to);
            frame_lengths[number / per_frame] = end + (checksums ? 4 : 0);
        }
    }
    const Byte* content = kind == COMPRESSED ? slots + (Word)pitch * number : block.frame + block.start;
    warp_copy(frame.to + position + BLOCK_HEADER_BYTES, content, length);
}
