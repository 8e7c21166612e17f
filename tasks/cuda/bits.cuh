// Reads and writes the bits of compressed streams, for the encoders that give one warp to each block.

typedef unsigned char Byte;
typedef unsigned long long Word;

constexpr unsigned WARP = 32, ALL = ~0u;
constexpr unsigned DESCRIPTION_BYTES = 288;  // More than any table needs.

__device__ inline unsigned highest_bit(unsigned value) { return 31 - __clz(value); }

// Reads 8 bytes from any address, by aligned loads.
__device__ inline Word load(const Byte* at) {
    const unsigned shift = (Word)at % 8 * 8;
    const Word* aligned = (const Word*)(at - shift / 8);
    return shift ? aligned[0] >> shift | aligned[1] << (64 - shift) : aligned[0];
}

// A field of a bit stream.
struct Bits {
    Word value;
    unsigned count;

    // These bits, with the others above them.
    __device__ Bits then(Bits above) const { return {value | above.value << count, count + above.count}; }
};

// Writes a short bit stream into bytes, from the lowest bit up.
struct Description {
    Byte bytes[DESCRIPTION_BYTES];
    unsigned bit_count;

    __device__ unsigned size() const { return (bit_count + 7) / 8; }

    __device__ void put(Bits bits) {
        for (unsigned done = 0; done < bits.count;) {
            const unsigned used = bit_count % 8, taken = min(8 - used, bits.count - done);
            const unsigned part = (unsigned)(bits.value >> done) & (1u << taken) - 1;
            bytes[bit_count / 8] = (used ? bytes[bit_count / 8] : 0) | part << used;
            bit_count += taken, done += taken;
        }
    }

    __device__ void pad_to_byte() { bit_count = 8 * size(); }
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
