// Copies between a dense box and the chunks that cover it. The prelude defines RANK and Element.

// One axis of a region.
struct Axis {
    long long length;  // The region's length.
    long long offset;  // Where the region begins within its first chunk.
    long long chunk;   // Elements in a chunk.
    long long chunks;  // Chunks that the region touches.
    long long extent;  // The dense box's length: less than the region's where chunks overhang the array.
    long long stride;  // The dense box's stride, in bytes.
};

// The region that a kernel walks, and the array's fill value, repeated to make 16 bytes.
struct Region {
    union {
        Element fill;
        long long fill_words[2];
    };
    Axis axes[RANK];
};

constexpr unsigned SEGMENT = 2048;  // Elements of a row that one line of threads takes.

// Calls `visit(chunk, element, dense, inside)` for this thread's elements of the region: with the chunk's number, the
// element's number in that chunk, its offset in bytes in the dense box, and whether it lies within that box.
// A line is one segment of one row, and is shared by the threads that have the same threadIdx.y.
template <typename Visit>
__device__ void walk(const Region& region, long long lines, Visit visit) {
    long long line = (long long)blockIdx.x * blockDim.y + threadIdx.y;
    if (line >= lines) return;
    const Axis last = region.axes[RANK - 1];
    const long long segments = (last.length + SEGMENT - 1) / SEGMENT;
    const long long begin = line % segments * SEGMENT;
    long long row = line / segments, chunk = 0, element = 0, dense = 0, chunks = last.chunks, elements = last.chunk;
    bool inside = true;
#pragma unroll
    for (int a = RANK - 2; a >= 0; a--) {
        const Axis axis = region.axes[a];
        const long long at = row % axis.length;
        row /= axis.length;
        chunk += (at + axis.offset) / axis.chunk * chunks;
        element += (at + axis.offset) % axis.chunk * elements;
        dense += at * axis.stride;
        inside = inside && at < axis.extent;
        chunks *= axis.chunks;
        elements *= axis.chunk;
    }
    const long long end = begin + SEGMENT < last.length ? begin + SEGMENT : last.length;
    long long x = begin + threadIdx.x;
    long long column = (x + last.offset) / last.chunk, within = (x + last.offset) % last.chunk;
    for (; x < end; x += blockDim.x) {
        visit(chunk + column, element + within, dense + x * last.stride, inside && x < last.extent);
        for (within += blockDim.x; within >= last.chunk; within -= last.chunk) column++;
    }
}

// Copies from chunks, given by their addresses, into the dense box. A null chunk is all fill.
extern "C" __global__ void gather(const Region region, long long lines, Element* const* chunks, char* box) {
    const Element blank = region.fill;
    walk(region, lines, [&](long long chunk, long long element, long long dense, bool) {
        const Element* source = chunks[chunk];
        *(Element*)(box + dense) = source ? source[element] : blank;
    });
}

// Copies the dense box into chunks that lie `pitch` bytes apart in `block`, and pads them with the fill.
// Sets `has_data` for each chunk that has any bits other than the fill's.
extern "C" __global__ void split(
    const Region region, long long lines, char* block, long long pitch, const char* box, int* has_data
) {
    const Element blank = region.fill;
    long long marked = -1;
    walk(region, lines, [&](long long chunk, long long element, long long dense, bool inside) {
        const Element value = inside ? *(const Element*)(box + dense) : blank;
        ((Element*)(block + chunk * pitch))[element] = value;
        if (chunk != marked && value != blank) {
            marked = chunk;
            if (!has_data[chunk]) has_data[chunk] = 1;
        }
    });
}
