// Connected components of a mask, by union-find. `seed` and `merge` build the forest, `survey` lists its roots, and
// `paint` writes labels. Each voxel points to an earlier voxel of its component, so a root is a first voxel.
// The prelude defines RANK, Index (wide enough for a voxel's flat index) and Number (the type of a label).

typedef unsigned long long Axes;  // A set of axes, with a bit for each.

constexpr Index BACKGROUND = ~(Index)0;

// An array's number of voxels, the set of axes along which voxels connect, and its length along each axis.
struct Shape {
    long long size, connected, lengths[RANK];
};

// An earlier neighbour: how far back it lies, and along which axes it is lower and higher.
struct Neighbour {
    long long back;
    Axes lower, higher;
};

__device__ long long thread() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }

// Finds a voxel's root, and shortens the path on its way.
// Whatever other threads do, a voxel only ever points to one of its ancestors.
__device__ Index root(volatile Index* parents, Index voxel) {
    for (Index parent = parents[voxel]; parent != voxel;) {
        const Index above = parents[parent];
        if (above != parent) parents[voxel] = above;
        voxel = parent;
        parent = above;
    }
    return voxel;
}

// Unites the components of two voxels, by pointing the later root to the earlier.
__device__ void join(Index* parents, Index a, Index b) {
    while ((a = root(parents, a)) != (b = root(parents, b)))
        if (atomicCAS(parents + max(a, b), max(a, b), min(a, b)) == max(a, b)) return;
}

// Along which axes a voxel is the first, is the last, and follows a set voxel that it is connected to.
struct Place {
    Axes first = 0, last = 0, follows = 0;

    __device__ Place(const Shape& shape, const bool* mask, Index voxel) {
        Index rest = voxel, stride = 1;
        for (int axis = RANK - 1; axis >= 0; axis--) {
            const Index length = shape.lengths[axis], at = rest % length;
            first |= (Axes)(at == 0) << axis;
            last |= (Axes)(at == length - 1) << axis;
            follows |= (Axes)(at && shape.connected >> axis & 1 && mask[voxel - stride]) << axis;
            rest /= length;
            stride *= length;
        }
    }
};

// Gives every voxel its first parent, and so joins the voxels of each row, a warp at a time.
extern "C" __global__ void seed(const Shape shape, const bool* mask, Index* parents) {
    const long long voxel = thread();
    const bool set = voxel < shape.size && mask[voxel];
    const bool in_rows = shape.connected >> (RANK - 1);
    const bool follows = set && in_rows && (Index)voxel % (Index)shape.lengths[RANK - 1] && mask[voxel - 1];
    const unsigned back = __clz(~(__ballot_sync(~0u, follows) << (31 - threadIdx.x % 32)));
    if (voxel < shape.size) parents[voxel] = set ? voxel - back : BACKGROUND;
}

// Joins each set voxel to the set ones among its `n` earlier neighbours.
extern "C" __global__ void merge(const Shape shape, const bool* mask, Index* parents, const Neighbour* around, int n) {
    const long long voxel = thread();
    if (voxel >= shape.size || !mask[voxel]) return;
    const Place place(shape, mask, voxel);
    for (const Neighbour* neighbour = around; neighbour < around + n; neighbour++) {
        const Index other = voxel - neighbour->back;
        if (neighbour->lower & place.first || neighbour->higher & place.last || !mask[other]) continue;
        // If both follow a set voxel in their rows, those two are joined in the same way.
        const bool implied = place.follows >> (RANK - 1) && other % (Index)shape.lengths[RANK - 1] && mask[other - 1];
        if (!implied) join(parents, voxel, other);
    }
}

// Lists each root, then the anchors of the wanted planes, in any order: as a key that sorts them, and a root.
// An anchor is a set voxel that follows no other along a connected axis of its plane.
// `entries` begins with their count, which may exceed `room`.
extern "C" __global__ void survey(
    const Shape shape, const bool* mask, Index* parents, Axes lower, Axes upper,
    unsigned long long* entries, long long room
) {
    const long long voxel = thread();
    if (voxel >= shape.size || !mask[voxel]) return;
    const Place place(shape, mask, voxel);
    const Index first = root(parents, voxel);
    const auto list = [&](long long kind) {
        const long long at = atomicAdd(entries, 1ull) + 1;
        if (at > room) return;
        entries[2 * at] = kind * shape.size + voxel;
        entries[2 * at + 1] = first;
    };
    if (first == voxel) list(0);
    for (int axis = 0; axis < RANK; axis++) {
        if (place.follows & ~((Axes)1 << axis)) continue;
        if ((lower & place.first) >> axis & 1) list(1 + axis);
        if ((upper & place.last) >> axis & 1) list(1 + RANK + axis);
    }
}

// Fills a box within the mask with numbers: the first for background, then one for each of the rising `roots`.
extern "C" __global__ void paint(
    const Shape shape, const Shape box, long long corner, Index* parents,
    const long long* roots, long long count, const Number* numbers, Number* out
) {
    if (thread() >= box.size) return;
    Index voxel = corner, rest = thread(), stride = 1;
    for (int axis = RANK - 1; axis >= 0; axis--) {
        voxel += rest % (Index)box.lengths[axis] * stride;
        rest /= (Index)box.lengths[axis];
        stride *= shape.lengths[axis];
    }
    long long label = 0;
    if (parents[voxel] != BACKGROUND) {
        const long long first = root(parents, voxel);
        for (long long beyond = count; label < beyond;) {
            const long long middle = (label + beyond) / 2;
            if (roots[middle] <= first) label = middle + 1;
            else beyond = middle;
        }
    }
    out[thread()] = numbers[label];
}
