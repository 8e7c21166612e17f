// Writes gzip and zlib streams, from RFC 1950, 1951 and 1952. The section numbers are those of RFC 1951.
//
// One warp compresses each block, which ends on a whole byte, so all the blocks of a stream are compressed at once.
// A second kernel joins them. The kernels take what those of zstd.cu do. The prelude defines IS_GZIP.

#include "bits.cuh"
#include "huffman.cuh"
#include "matches.cuh"
#include "deflate_checksums.cuh"

constexpr unsigned BLOCK_BYTES = 65520;  // It must fit one stored block, and equal that in lz_encoders.py.
constexpr unsigned STORED_HEADER_BYTES = 5;
constexpr unsigned END_OF_BLOCK = 256, LITERAL_SYMBOLS = 286, DISTANCE_SYMBOLS = 30;
constexpr unsigned FIRST_LENGTH = 256, FIRST_DISTANCE = 1 << 15;  // Tokens below these are literals, and lengths.

// What a block is cut into: a token for each literal, and two for each match, its length and its distance.
struct Parse {
    static constexpr unsigned MIN_MATCH = 4, MAX_MATCH = 258, MAX_OFFSET = 1 << 15;

    unsigned short* tokens;
    unsigned count = 0;
    unsigned matches = 0;             // The lanes at which one begins in this round.
    unsigned length = 0, offset = 0;  // Of this lane's.

    __device__ void add_match(unsigned lane, unsigned, unsigned its_length, unsigned its_offset) {
        matches |= 1u << lane;
        if (threadIdx.x == lane) length = its_length, offset = its_offset;
    }

    __device__ void end_round(unsigned literals, const Byte* own) {
        const unsigned lane = threadIdx.x, before = (1u << lane) - 1;
        unsigned short* token = tokens + count + __popc(literals & before) + 2 * __popc(matches & before);
        if (literals >> lane & 1) *token = *own;
        if (matches >> lane & 1) token[0] = FIRST_LENGTH + length - 3, token[1] = FIRST_DISTANCE + offset - 1;
        count += __popc(literals) + 2 * __popc(matches);
        matches = 0;
    }
};

// A code whose alphabet has SYMBOLS, rounded up to whole warps.
template <unsigned SYMBOLS>
struct Code : Alphabet<(SYMBOLS + WARP - 1) / WARP * WARP> {
    // Makes the code for `distinct` sorted symbols, two or more (3.2.2). For one thread.
    __device__ void build(unsigned distinct) {
        unsigned of_length[MAX_CODE_BITS + 1] = {}, next_code[MAX_CODE_BITS + 1];
        this->find_lengths(distinct, of_length);
        for (unsigned length = 1, code = 0; length <= MAX_CODE_BITS; code = (code + of_length[length++]) * 2)
            next_code[length] = code;
        for (unsigned symbol = 0; symbol < SYMBOLS; symbol++)
            if (const unsigned length = this->lengths[symbol])  // A code is read from its highest bit.
                this->codes[symbol] = __brev(next_code[length]++) >> (32 - length);
    }
};

struct CodeMemory {
    Code<LITERAL_SYMBOLS> literals;  // With the lengths.
    Code<DISTANCE_SYMBOLS> distances;
    Description description;
};

// A warp's shared memory, which serves one phase after another.
union Memory {
    unsigned latest[1 << HASH_BITS];
    CodeMemory codes;
};

// A token as a symbol of its alphabet, and the further bits that tell it from others with that symbol.
struct Coded {
    unsigned symbol;
    Bits extra;
};

// Codes a number by its highest bit and the `kept` bits below that.
__device__ inline Coded coded_by_magnitude(unsigned number, unsigned kept) {
    const unsigned width = max(highest_bit(number | 1), kept) - kept;
    return {(width << kept) + (number >> width), {number & (1u << width) - 1, width}};
}

// The codes of 3.2.5.
__device__ inline Coded coded(unsigned token) {
    if (token < FIRST_LENGTH) return {token, {0, 0}};
    if (token >= FIRST_DISTANCE) return coded_by_magnitude(token - FIRST_DISTANCE, 1);
    if (token == FIRST_LENGTH + Parse::MAX_MATCH - 3) return {LITERAL_SYMBOLS - 1, {0, 0}};
    const Coded length = coded_by_magnitude(token - FIRST_LENGTH, 2);
    return {END_OF_BLOCK + 1 + length.symbol, length.extra};
}

// Writes a block's header with the lengths of both codes (3.2.7).
// The lengths' own code is always the same: four bits for each of 0 to 12, and for each of the three repeats.
__device__ void describe(CodeMemory& memory) {
    constexpr unsigned SHORT_ZEROS = 14, LONG_ZEROS = 15;  // The codes of the symbols 17 and 18.
    Description& out = memory.description;
    const auto put_code = [&](unsigned code) { out.put({__brev(code) >> 28, 4}); };
    const auto length_of = [&](unsigned i) {
        return i < LITERAL_SYMBOLS ? memory.literals.lengths[i] : memory.distances.lengths[i - LITERAL_SYMBOLS];
    };
    out.bit_count = 0;
    out.put(Bits{2 << 1, 3}.then({LITERAL_SYMBOLS - 257, 5}).then({DISTANCE_SYMBOLS - 1, 5}).then({18 - 4, 4}));
    for (unsigned place = 0; place < 18; place++) out.put({place == 14 || place == 16 ? 0u : 4u, 3});  // Not 13 or 14.
    for (unsigned i = 0, total = LITERAL_SYMBOLS + DISTANCE_SYMBOLS; i < total;) {
        unsigned zeros = 0;
        while (zeros < 138 && i + zeros < total && !length_of(i + zeros)) zeros++;
        if (zeros >= 11) put_code(LONG_ZEROS), out.put({zeros - 11, 7});
        else if (zeros >= 3) put_code(SHORT_ZEROS), out.put({zeros - 3, 3});
        else put_code(length_of(i));
        i += zeros >= 3 ? zeros : 1;
    }
}

// Counts the tokens, and builds and describes both codes.
__device__ void build_codes(const Parse& parse, CodeMemory& memory) {
    memory.literals.clear();
    memory.distances.clear();
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < parse.count; i += WARP) {
        const unsigned token = parse.tokens[i];
        atomicAdd((token < FIRST_DISTANCE ? memory.literals.counts : memory.distances.counts) + coded(token).symbol, 1);
    }
    if (threadIdx.x < 2) atomicAdd(memory.distances.counts + threadIdx.x, 1);  // A code needs two symbols.
    if (threadIdx.x == 0) memory.literals.counts[END_OF_BLOCK] = 1;
    const unsigned literals = memory.literals.sort(), distances = memory.distances.sort();
    if (threadIdx.x == 0) memory.literals.build(literals), memory.distances.build(distances), describe(memory);
    __syncwarp();
}

// Compresses a block into `out`, which has room for its own size. Returns the length, or that of a stored block.
__device__ unsigned compress_block(const Block& block, const Strides strides, Parse parse, Byte* out) {
    __shared__ Memory memory;
    __shared__ unsigned staged[WarpWriter::STAGED_WORDS];
    const unsigned size = block.stop - block.start;
    for (unsigned i = threadIdx.x; i < WarpWriter::STAGED_WORDS; i += WARP) staged[i] = 0;
    find_matches(block, strides, memory.latest, parse);
    const CodeMemory& codes = memory.codes;
    build_codes(parse, memory.codes);

    WarpWriter writer = {staged, (unsigned*)out, (size + 3) / 4, 0};
    const Description& header = codes.description;
    writer.put_bytes(header.bytes, header.bit_count / 8);
    if (header.bit_count % 8) writer.put_once({header.bytes[header.bit_count / 8], header.bit_count % 8});
    for (unsigned start = 0; start < parse.count; start += 4 * WARP) {
        Bits halves[2] = {};
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            if (start + 4 * threadIdx.x + i >= parse.count) break;
            const unsigned token = parse.tokens[start + 4 * threadIdx.x + i];
            const auto [symbol, extra] = coded(token);
            const Bits code = token < FIRST_DISTANCE ? codes.literals.code_of(symbol) : codes.distances.code_of(symbol);
            halves[i / 2] = halves[i / 2].then(code).then(extra);
        }
        writer.put(halves[0], halves[1]);
    }
    // An empty stored block follows, since that ends on a whole byte (3.2.4).
    writer.put_once(codes.literals.code_of(END_OF_BLOCK).then({0, 3}));
    writer.put_once(Bits{0, (8 - writer.bit_count % 8) % 8}.then({0xffff0000, 32}));
    return writer.size() < size ? writer.size() : size + STORED_HEADER_BYTES;
}

// Compresses `count` blocks into their slots of `pitch` bytes, and stores their lengths. One that is longer than its
// size is to be stored as it is, and its slot goes unused. Each warp has twice the pitch of `work`.
extern "C" __global__ void __launch_bounds__(WARP, 32) compress(
    const Frame* frames, unsigned per_frame, unsigned pitch, Byte* slots, unsigned* lengths, unsigned count,
    const Strides* strides, Byte* work
) {
    const Parse empty = {(unsigned short*)(work + 2ull * pitch * blockIdx.x)};
    for (unsigned number = blockIdx.x; number < count; number += gridDim.x) {
        const Block block = block_of(frames, per_frame, number, BLOCK_BYTES);
        Byte* slot = slots + (Word)pitch * number;
        const unsigned length = block.start < block.stop ? compress_block(block, *strides, empty, slot) : 0;
        if (threadIdx.x == 0) lengths[number] = length;
    }
}

// Stores the checksum of each stream's content, as its last bytes have it in little-endian order.
extern "C" __global__ void __launch_bounds__(WARP) checksum(const Frame* frames, unsigned* checksums) {
    const Frame frame = frames[blockIdx.x];
    const unsigned found = IS_GZIP ? crc_32(frame.from, frame.size) : swapped(adler_32(frame.from, frame.size));
    if (threadIdx.x == 0) checksums[blockIdx.x] = found;
}

// Puts each block into its stream, between the header and the trailer, and stores the streams' lengths.
extern "C" __global__ void __launch_bounds__(WARP) assemble(
    const Frame* frames, unsigned per_frame, unsigned pitch, const Byte* slots, const unsigned* lengths,
    const unsigned* checksums, long long* frame_lengths
) {
    const unsigned number = blockIdx.x, length = lengths[number];
    if (!length) return;
    const Frame frame = frames[number / per_frame];
    const Block block = block_of(frames, per_frame, number, BLOCK_BYTES);
    const unsigned size = block.stop - block.start;
    const unsigned position = (IS_GZIP ? 10 : 2) + length_before(lengths, per_frame, number), end = position + length;
    if (length > size) warp_copy(frame.to + position + STORED_HEADER_BYTES, block.frame + block.start, size);
    else warp_copy(frame.to + position, slots + (Word)pitch * number, length);
    if (threadIdx.x) return;

    if (length > size) Patch{position, Bits{0, 8}.then({size, 16}).then({~size & 0xffff, 16})}.apply(frame.to);
    if (!block.start) {  // A gzip header with no time and no system, or a zlib header with the largest window.
        Patch{0, IS_GZIP ? Bits{0x088b1f, 64} : Bits{0x0178, 16}}.apply(frame.to);
        if (IS_GZIP) Patch{8, {0xff00, 16}}.apply(frame.to);
    }
    if (block.stop == frame.size) {
        Patch{end, Bits{3, 16}.then({checksums[number / per_frame], 32})}.apply(frame.to);  // An empty last block.
        if (IS_GZIP) Patch{end + 6, {(Word)frame.size, 32}}.apply(frame.to);
        frame_lengths[number / per_frame] = end + (IS_GZIP ? 10 : 6);
    }
}
