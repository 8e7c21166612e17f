// Byte movement for the codecs: batches of copies, and Blosc's shuffles.

typedef unsigned char Byte;

// One copy of a range of bytes.
struct Move {
    const Byte* from;
    Byte* to;
    long long length;
};

// One thread's part of a move: every `step`th piece from `first`. A piece is 16 bytes if both addresses are aligned.
__device__ void copy_strided(const Move m, long long first, long long step) {
    struct alignas(16) Wide { long long a, b; };
    const long long wide = ((long long)m.from | (long long)m.to) % 16 ? 0 : m.length / 16;
    for (long long i = first; i < wide; i += step) ((Wide*)m.to)[i] = ((const Wide*)m.from)[i];
#pragma unroll 4
    for (long long i = wide * 16 + first; i < m.length; i += step) m.to[i] = m.from[i];
}

// Does one move with the whole grid. Either end may be pinned host memory.
extern "C" __global__ void copy(const Byte* from, Byte* to, long long length) {
    copy_strided({from, to, length}, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

// Does many moves. The blocks that share blockIdx.x do one.
extern "C" __global__ void move(const Move* moves) {
    copy_strided(moves[blockIdx.x], blockIdx.y * blockDim.x + threadIdx.x, gridDim.y * blockDim.x);
}

// One chunk to pass through Blosc's byte or bit shuffle, block by block.
struct Shuffle {
    const Byte* from;
    Byte* to;
    long long typesize, blocksize, bits;  // `bits` is 1 for the bit shuffle, and 0 for the byte shuffle.
};

// Calls `shuffled(block, count, item, byte)` for what Blosc rearranges, and copies the rest as Blosc does.
// `block` is the offset of a Blosc block in the chunk, and `count` the number of whole items in that block.
template <typename Shuffled>
__device__ void for_each_item(const Shuffle& s, unsigned size, Shuffled shuffled) {
    const unsigned typesize = s.typesize, blocksize = s.blocksize;
    const unsigned per_block = (blocksize + typesize - 1) / typesize;
    const unsigned total = size / blocksize * per_block + (size % blocksize + typesize - 1) / typesize;
    for (unsigned i = blockIdx.y * blockDim.x + threadIdx.x; i < total; i += gridDim.y * blockDim.x) {
        const unsigned block = i / per_block * blocksize, item = i % per_block;
        const unsigned length = size - block < blocksize ? size - block : blocksize, count = length / typesize;
        const bool moved = item < count && !(s.bits && count % 8);
        for (unsigned byte = 0; byte < typesize; byte++) {
            const unsigned at = item * typesize + byte;
            if (moved) shuffled(block, count, item, byte);
            else if (at < length) s.to[block + at] = s.from[block + at];
        }
    }
}

// Gathers items from their planes of bytes or bits. The blocks that share blockIdx.x do one chunk of `size` bytes.
extern "C" __global__ void unshuffle(const Shuffle* chunks, unsigned size) {
    const Shuffle s = chunks[blockIdx.x];
    for_each_item(s, size, [&](unsigned block, unsigned count, unsigned item, unsigned byte) {
        const Byte* plane = s.from + block + byte * count;
        unsigned value = 0;
        if (!s.bits) value = plane[item];
        else
            for (unsigned bit = 0; bit < 8; bit++)
                value |= (plane[bit * (count / 8) + item / 8] >> item % 8 & 1) << bit;
        s.to[block + item * (unsigned)s.typesize + byte] = value;
    });
}

// Spreads items into planes of bytes or bits: the inverse of `unshuffle`.
extern "C" __global__ void shuffle(const Shuffle* chunks, unsigned size) {
    const Shuffle s = chunks[blockIdx.x];
    for_each_item(s, size, [&](unsigned block, unsigned count, unsigned item, unsigned byte) {
        const Byte* column = s.from + block + byte;
        const unsigned typesize = s.typesize;
        unsigned value = 0;
        if (!s.bits) {
            value = column[item * typesize];
        } else {
            const unsigned bit = item / (count / 8), first = item % (count / 8) * 8;
            for (unsigned k = 0; k < 8; k++) value |= (column[(first + k) * typesize] >> bit & 1) << k;
        }
        s.to[block + byte * count + item] = value;
    });
}
