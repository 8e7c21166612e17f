// Connected components by union-find. Each cell points to an earlier cell of its component, so a root is a first cell.
// The prelude defines RANK, Cell (wide enough for an index) and Number.

typedef unsigned long long Axes;  // A bit for each.

constexpr Cell BACKGROUND = ~(Cell)0;

struct Shape {
    long long size, connected, lengths[RANK];
};

// An earlier neighbour: how far back it lies, and along which axes it is lower and higher.
struct Neighbour {
    long long back;
    Axes lower, higher;
};

__device__ long long thread() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }

// Shortens the path on its way. Whatever other threads do, a cell only ever points to one of its ancestors.
__device__ Cell root(volatile Cell* parents, Cell cell) {
    for (Cell parent = parents[cell]; parent != cell;) {
        const Cell above = parents[parent];
        if (above != parent) parents[cell] = above;
        cell = parent;
        parent = above;
    }
    return cell;
}

__device__ void join(Cell* parents, Cell a, Cell b) {
    while ((a = root(parents, a)) != (b = root(parents, b)))
        if (atomicCAS(parents + max(a, b), max(a, b), min(a, b)) == max(a, b)) return;
}

// Along which axes a cell is the first, is the last, and follows a set cell that it is connected to.
struct Place {
    Axes first = 0, last = 0, follows = 0;

    __device__ Place(const Shape* shape, const bool* mask, Cell cell) {
        Cell rest = cell, stride = 1;
        for (int axis = RANK - 1; axis >= 0; axis--) {
            const Cell length = shape->lengths[axis], at = rest % length;
            first |= (Axes)(at == 0) << axis;
            last |= (Axes)(at == length - 1) << axis;
            follows |= (Axes)(at && shape->connected >> axis & 1 && mask[cell - stride]) << axis;
            rest /= length;
            stride *= length;
        }
    }
};

// Joins the cells of each row, a warp at a time.
extern "C" __global__ void seed(const Shape* shape, const bool* mask, Cell* parents) {
    const long long cell = thread();
    const bool set = cell < shape->size && mask[cell];
    const bool in_rows = shape->connected >> (RANK - 1);
    const bool follows = set && in_rows && (Cell)cell % (Cell)shape->lengths[RANK - 1] && mask[cell - 1];
    const unsigned back = __clz(~(__ballot_sync(~0u, follows) << (31 - threadIdx.x % 32)));
    if (cell < shape->size) parents[cell] = set ? cell - back : BACKGROUND;
}

extern "C" __global__ void merge(const Shape* shape, const bool* mask, Cell* parents, const Neighbour* around, int n) {
    const long long cell = thread();
    if (cell >= shape->size || !mask[cell]) return;
    const Place place(shape, mask, cell);
    for (const Neighbour* each = around; each < around + n; each++) {
        const Cell other = cell - each->back;
        if (each->lower & place.first || each->higher & place.last || !mask[other]) continue;
        // If both follow a set cell in their rows, those two are joined in the same way.
        const bool implied = place.follows >> (RANK - 1) && other % (Cell)shape->lengths[RANK - 1] && mask[other - 1];
        if (!implied) join(parents, cell, other);
    }
}

// Lists each root, then the anchors of the wanted planes, in any order: as a key that sorts them, and a root.
// `found` begins with their count, which may exceed `room`.
extern "C" __global__ void survey(
    const Shape* shape, const bool* mask, Cell* parents, Axes lower, Axes upper,
    unsigned long long* found, long long room
) {
    const long long cell = thread();
    if (cell >= shape->size || !mask[cell]) return;
    const Place place(shape, mask, cell);
    const Cell first = root(parents, cell);
    const auto list = [&](long long kind) {
        const long long at = atomicAdd(found, 1ull) + 1;
        if (at > room) return;
        found[2 * at] = kind * shape->size + cell;
        found[2 * at + 1] = first;
    };
    if (first == cell) list(0);
    for (int axis = 0; axis < RANK; axis++) {
        if (place.follows & ~((Axes)1 << axis)) continue;
        if ((lower & place.first) >> axis & 1) list(1 + axis);
        if ((upper & place.last) >> axis & 1) list(1 + RANK + axis);
    }
}

// Fills a box of the mask's with numbers: the first for background, then one for each of the rising `roots`.
extern "C" __global__ void paint(
    const Shape* shape, const Shape* box, long long corner, Cell* parents,
    const long long* roots, long long count, const Number* numbers, Number* out
) {
    if (thread() >= box->size) return;
    Cell cell = corner, rest = thread(), stride = 1;
    for (int axis = RANK - 1; axis >= 0; axis--) {
        cell += rest % (Cell)box->lengths[axis] * stride;
        rest /= (Cell)box->lengths[axis];
        stride *= shape->lengths[axis];
    }
    long long label = 0;
    if (parents[cell] != BACKGROUND) {
        const long long first = root(parents, cell);
        for (long long beyond = count; label < beyond;) {
            const long long middle = (label + beyond) / 2;
            if (roots[middle] <= first) label = middle + 1;
            else beyond = middle;
        }
    }
    out[thread()] = numbers[label];
}
