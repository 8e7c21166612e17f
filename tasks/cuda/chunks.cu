// Copies between a dense box and the chunks that cover it. The prelude defines RANK and Cell.

struct Axis {
    long long length;  // Of the region that is walked.
    long long offset;  // Of the region within its first chunk.
    long long chunk;   // Cells in a chunk.
    long long chunks;  // Chunks that the region touches.
    long long extent;  // Of the dense box: less than the region where chunks overhang the array.
    long long stride;  // Of the dense box, in bytes.
};

constexpr unsigned SEGMENT = 2048;  // Cells of a row that one line of threads takes.

template <typename Visit>
__device__ void walk(const Axis* axes, long long lines, Visit visit) {
    long long line = (long long)blockIdx.x * blockDim.y + threadIdx.y;
    if (line >= lines) return;
    const Axis last = axes[RANK - 1];
    const long long segments = (last.length + SEGMENT - 1) / SEGMENT;
    const long long begin = line % segments * SEGMENT;
    long long row = line / segments, chunk = 0, cell = 0, dense = 0, chunks = last.chunks, cells = last.chunk;
    bool inside = true;
    for (int a = RANK - 2; a >= 0; a--) {
        const Axis axis = axes[a];
        const long long at = row % axis.length;
        row /= axis.length;
        chunk += (at + axis.offset) / axis.chunk * chunks;
        cell += (at + axis.offset) % axis.chunk * cells;
        dense += at * axis.stride;
        inside = inside && at < axis.extent;
        chunks *= axis.chunks;
        cells *= axis.chunk;
    }
    const long long end = begin + SEGMENT < last.length ? begin + SEGMENT : last.length;
    long long x = begin + threadIdx.x;
    long long column = (x + last.offset) / last.chunk, within = (x + last.offset) % last.chunk;
    for (; x < end; x += blockDim.x) {
        visit(chunk + column, cell + within, dense + x * last.stride, inside && x < last.extent);
        for (within += blockDim.x; within >= last.chunk; within -= last.chunk) column++;
    }
}

// A null chunk is all fill.
extern "C" __global__ void gather(const Axis* axes, long long lines, const Cell* fill, Cell* const* chunks, char* box) {
    const Cell blank = *fill;
    walk(axes, lines, [&](long long chunk, long long cell, long long dense, bool) {
        const Cell* source = chunks[chunk];
        *(Cell*)(box + dense) = source ? source[cell] : blank;
    });
}

// Sets `used` for each chunk that has any bits other than the fill's.
extern "C" __global__ void split(
    const Axis* axes, long long lines, const Cell* fill, char* block, long long pitch, const char* box, int* used
) {
    const Cell blank = *fill;
    long long marked = -1;
    walk(axes, lines, [&](long long chunk, long long cell, long long dense, bool inside) {
        const Cell value = inside ? *(const Cell*)(box + dense) : blank;
        ((Cell*)(block + chunk * pitch))[cell] = value;
        if (chunk != marked && value != blank) {
            marked = chunk;
            if (!used[chunk]) used[chunk] = 1;
        }
    });
}
