// Picks values along every axis of an array in one pass, which pads a tile. The prelude defines RANK, Index (wide
// enough for a flat index of the result) and Element.

// The result's number of elements, and its length along each axis.
struct Shape {
    long long size, lengths[RANK];
};

// `offsets` has, for each axis in turn, how many bytes into `from` each of the result's positions leads.
extern "C" __global__ void take(const Shape shape, const long long* offsets, const char* from, Element* to) {
    const long long step = (long long)gridDim.x * blockDim.x;
#pragma unroll 4
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < shape.size; i += step) {
        long long first = 0, offset = 0;
        for (int axis = 0; axis < RANK; axis++) first += shape.lengths[axis];
        Index rest = i;
        for (int axis = RANK - 1; axis > 0; axis--) {
            first -= shape.lengths[axis];
            offset += offsets[first + rest % (Index)shape.lengths[axis]];
            rest /= (Index)shape.lengths[axis];
        }
        to[i] = *(const Element*)(from + offset + offsets[rest]);
    }
}
