// Byte movement for the codecs.

typedef unsigned char Byte;

struct Move {
    const Byte* from;
    Byte* to;
    long long length;
};

__device__ void share(const Move m, long long first, long long step) {
    struct alignas(16) Wide { long long a, b; };
    const long long wide = ((long long)m.from | (long long)m.to) % 16 ? 0 : m.length / 16;
    for (long long i = first; i < wide; i += step) ((Wide*)m.to)[i] = ((const Wide*)m.from)[i];
#pragma unroll 4
    for (long long i = wide * 16 + first; i < m.length; i += step) m.to[i] = m.from[i];
}

extern "C" __global__ void copy(const Byte* from, Byte* to, long long length) {
    share({from, to, length}, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

// Each row of blocks does one move.
extern "C" __global__ void move(const Move* moves) {
    share(moves[blockIdx.x], blockIdx.y * blockDim.x + threadIdx.x, gridDim.y * blockDim.x);
}

// One chunk to pass through Blosc's byte or bit shuffle, block by block.
struct Shuffle {
    const Byte* from;
    Byte* to;
    long long typesize, blocksize, bits;
};

// Calls `shuffled(block, count, item, byte)` for what Blosc rearranges, and copies the rest as Blosc does.
template <typename Shuffled>
__device__ void each_item(const Shuffle& s, unsigned size, Shuffled shuffled) {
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

extern "C" __global__ void unshuffle(const Shuffle* chunks, unsigned size) {
    const Shuffle s = chunks[blockIdx.x];
    each_item(s, size, [&](unsigned block, unsigned count, unsigned item, unsigned byte) {
        const Byte* plane = s.from + block + byte * count;
        unsigned value = 0;
        if (!s.bits) value = plane[item];
        else for (unsigned bit = 0; bit < 8; bit++) value |= (plane[bit * (count / 8) + item / 8] >> item % 8 & 1) << bit;
        s.to[block + item * (unsigned)s.typesize + byte] = value;
    });
}

extern "C" __global__ void shuffle(const Shuffle* chunks, unsigned size) {
    const Shuffle s = chunks[blockIdx.x];
    each_item(s, size, [&](unsigned block, unsigned count, unsigned item, unsigned byte) {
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
