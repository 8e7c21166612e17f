// Writes standard zstd frames, from RFC 8878, whose section numbers the comments give.
//
// One warp compresses each block. A block has its own tables and uses no offset of an earlier one, so all the blocks of
// a frame are compressed at once. A second kernel joins them. The result depends on nothing but the input.

#include "zstd_tables.cuh"
#include "zstd_matches.cuh"
#include "zstd_checksum.cuh"

constexpr unsigned BLOCK_BYTES = 1 << 16;  // Must equal that of zstd.py.
constexpr unsigned BLOCK_HEADER_BYTES = 3;
constexpr unsigned MIN_HUFFMAN_LITERALS = 64;  // Fewer would not pay for the code's description.
enum Kind { RAW, REPEATED, COMPRESSED };       // Of a block, a literals section and a table alike.
enum Field { LITERAL_COUNT, OFFSET, MATCH_LENGTH, FIELDS };  // Of a sequence, in the order of their tables.

// One frame to write.
struct Frame {
    const Byte* from;
    Byte* to;
    long long size;
};

// Writes a bit stream to global memory. Each call appends the bits of all the lanes, those of lane 0 first.
struct WarpWriter {
    static constexpr unsigned STAGED_WORDS = 3 * WARP + 3;  // For up to 96 bits of each lane.

    unsigned* staged;  // Shared memory. Between calls it is zero, but for the last word's bits at its start.
    unsigned* out;
    unsigned room_words;  // What does not fit is counted, but not written.
    unsigned bit_count;

    __device__ void put(Bits low, Bits high = {0, 0}) {
        const unsigned lane = threadIdx.x, own = low.count + high.count, carried = bit_count % 32;
        unsigned end = own;
        for (unsigned step = 1; step < WARP; step *= 2) {
            const unsigned below = __shfl_up_sync(ALL, end, step);
            if (lane >= step) end += below;
        }
        stage(low.value, carried + end - own);
        stage(high.value, carried + end - high.count);
        const unsigned added = __shfl_sync(ALL, end, WARP - 1), whole_words = (carried + added) / 32;
        __syncwarp();
        const unsigned rest = staged[whole_words];
        __syncwarp();
        for (unsigned i = lane; i <= whole_words; i += WARP) {  // The last word is written again once it has grown.
            if (bit_count / 32 + i < room_words) out[bit_count / 32 + i] = staged[i];
            staged[i] = i ? 0 : rest;
        }
        __syncwarp();
        bit_count += added;
    }

    // Appends bits that all the lanes have, once.
    __device__ void put_once(Bits bits) { put(threadIdx.x ? Bits{0, 0} : bits); }

    __device__ void put_bytes(const Byte* bytes, unsigned count) {
        for (unsigned start = 0; start < count; start += 8 * WARP) {
            Bits bits = {0, 0};
            for (unsigned i = start + 8 * threadIdx.x; i < count && bits.count < 64; i++)
                bits = bits.then({bytes[i], 8});
            put(bits);
        }
    }

    // Ends a stream that is read backwards: with a set bit, and then zeros up to a whole byte.
    __device__ void end_stream() { put_once({1, 8 - bit_count % 8}); }

    __device__ unsigned size() const { return bit_count / 8; }

private:
    __device__ void stage(Word value, unsigned position) {
        unsigned* word = staged + position / 32;
        const Word above = value >> (32 - position % 32);
        if (value) atomicOr(word, (unsigned)value << position % 32);
        if (above) atomicOr(word + 1, (unsigned)above);
        if (above >> 32) atomicOr(word + 2, (unsigned)(above >> 32));
    }
};

// Bytes that can be filled in only once what follows them is written.
struct Patch {
    unsigned position;
    Bits bits;

    __device__ void apply(Byte* out) const {
        for (unsigned i = 0; i < bits.count / 8; i++) out[position + i] = bits.value >> 8 * i;
    }
};

struct LiteralMemory {
    unsigned counts[256], work[256];
    Byte rarest_first[256];
    HuffmanCode code;
    FseTable weights;
    Description description;
};

struct SequenceMemory {
    unsigned counts[FIELDS][FSE_SYMBOLS];
    FseTable tables[FIELDS];
    Description descriptions[FIELDS];
    unsigned short passed[FIELDS][WARP];  // For each of 32 sequences its symbol, and then its state's bits.
};

// A warp's shared memory, which serves one phase after another.
union Memory {
    unsigned latest[1 << HASH_BITS];
    LiteralMemory literals;
    SequenceMemory sequences;
};

// Counts the literals, and sorts the bytes by that. Returns how many bytes occur.
__device__ unsigned count_literals(const Parse& parse, LiteralMemory& memory) {
    const unsigned lane = threadIdx.x;
    for (unsigned byte = lane; byte < 256; byte += WARP) memory.counts[byte] = 0;
    __syncwarp();
#pragma unroll 8
    for (unsigned i = lane; i < parse.literal_count; i += WARP) atomicAdd(memory.counts + parse.literals[i], 1);
    __syncwarp();
    unsigned distinct = 0;
    for (unsigned byte = lane; byte < 256; byte += WARP) {
        const unsigned count = memory.counts[byte], key = count << 8 | byte;
        if (count) {
            unsigned rank = 0;
            for (unsigned other = 0; other < 256; other++)
                rank += memory.counts[other] && (memory.counts[other] << 8 | other) < key;
            memory.rarest_first[rank] = byte;
        }
        distinct += __popc(__ballot_sync(ALL, count));
    }
    __syncwarp();
    return distinct;
}

// Builds the literals' Huffman code. Returns whether it makes them shorter.
__device__ bool build_code(const Parse& parse, unsigned distinct, LiteralMemory& memory) {
    bool pays = false;
    if (threadIdx.x == 0) {
        memory.code.build(memory.counts, memory.rarest_first, distinct, memory.work);
        unsigned bits = 0;
        for (unsigned byte = 0; byte < 256; byte++) bits += memory.counts[byte] * memory.code.lengths[byte];
        constexpr unsigned overhead = 6 + 4 + 2;  // The streams' sizes and ends, and a longer header.
        pays = memory.code.describe(memory.description, memory.weights, memory.work) &&
               bits / 8 + memory.description.size() + overhead < parse.literal_count;
    }
    __syncwarp();
    return __ballot_sync(ALL, pays);
}

// Writes one Huffman stream. Its last literal comes first, since it is read backwards.
__device__ void put_stream(WarpWriter& writer, const Byte* literals, int count, const HuffmanCode& code) {
    for (int left = count; left > 0; left -= 8 * WARP) {
        const int last = left - 1 - 8 * (int)threadIdx.x;
        Bits halves[2] = {};
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (i <= last) halves[i / 4] = halves[i / 4].then(code.of(literals[last - i]));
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
        for (unsigned field = 0; field < FIELDS; field++) memory.passed[field][lane] = own.fields[field].symbol;
        __syncwarp();
        for (unsigned i = 0; lane < FIELDS && i < batch; i++) {
            Bits bits = {0, 0};
            if (done + i) bits = memory.tables[lane].step_back(state, memory.passed[lane][i]);
            else state = memory.tables[lane].last_state(memory.passed[lane][i]);
            memory.passed[lane][i] = bits.count << 8 | bits.value;
        }
        __syncwarp();
        const auto state_bits = [&](Field field) {
            return Bits{memory.passed[field][lane] & 255u, (unsigned)memory.passed[field][lane] >> 8};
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
__device__ unsigned compress_block(const Block& block, const Strides& strides, Parse parse, Byte* out) {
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

// The block with this number among those of a batch, which has `per_frame` for each frame. Past its frame it is empty.
__device__ inline Block block_of(const Frame* frames, unsigned per_frame, unsigned number) {
    const Frame frame = frames[number / per_frame];
    const unsigned size = frame.size, start = min(number % per_frame * BLOCK_BYTES, size);
    return {frame.from, start, min(start + BLOCK_BYTES, size)};
}

// Compresses `count` blocks into their slots of `pitch` bytes, and stores their lengths. A block of one repeated byte
// has the length 1, one that stays as it is has its own size, and the slots of both go unused.
// Each warp has twice the pitch of `work`.
extern "C" __global__ void __launch_bounds__(WARP, 32) compress(
    const Frame* frames, unsigned per_frame, unsigned pitch, Byte* slots, unsigned* lengths, unsigned count,
    const long long* neighbours, Byte* work
) {
    Strides strides;
    for (unsigned i = 0; i < CANDIDATES - 1; i++) strides.bytes[i] = neighbours[i] >> WINDOW_BITS ? 0 : neighbours[i];
    Byte* own_work = work + 2ull * pitch * blockIdx.x;
    const Parse empty = {own_work, (Sequence*)(own_work + 2 * pitch), 0, 0};
    for (unsigned number = blockIdx.x; number < count; number += gridDim.x) {
        const Block block = block_of(frames, per_frame, number);
        unsigned length = min(block.stop - block.start, 1u);
        if (length && block.start + 1 + warp_match(block, block.start + 1, 1) < block.stop)
            length = compress_block(block, strides, empty, slots + (Word)pitch * number);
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
    const Block block = block_of(frames, per_frame, number);
    const unsigned size = block.stop - block.start;

    // The frame's header (3.1.1.1) has its size in four bytes, and a window if it is not its own.
    const bool has_window = frame.size > 1 << WINDOW_BITS;
    Bits header = {2u << 6 | !has_window << 5 | !!checksums << 2, 8};
    if (has_window) header = header.then({(WINDOW_BITS - 10) << 3, 8});
    header = header.then({(Word)frame.size, 32});
    unsigned position = 0;
    for (unsigned earlier = number - number % per_frame + lane; earlier < number; earlier += WARP)
        position += BLOCK_HEADER_BYTES + lengths[earlier];
    for (unsigned step = 1; step < WARP; step *= 2) position += __shfl_xor_sync(ALL, position, step);
    position += 4 + header.count / 8;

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
    Byte* to = frame.to + position + BLOCK_HEADER_BYTES;
#pragma unroll 16
    for (unsigned i = lane; i < length; i += WARP) to[i] = content[i];
}
