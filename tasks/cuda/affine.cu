// Resamples a tile at the places that an affine map gives, with the arithmetic of filters/resampling.py.
//
// It needs these defined: RANK; the types Value and Work; IS_FLOAT; ORDER, which is 0 or 1; INTERPOLATED, with a bit
// for each axis along which places fall between elements; HAS_OUTSIDE; and `Value finish(Work)`.

// One axis of the result and of the input. It must match the table in gpu/fused_affine.py.
struct Axis {
    long long result_start, result_length;
    long long tile_start, tile_length, input_length;
    double offset, factors[RANK];  // The input's axis, as a row of the map.
};

// The elements on either side of a place along one axis, as offsets into the tile.
struct Neighbours {
    long long below, above;
    Work weight;
};

// These are never contracted into a fused multiply-add, which would round otherwise.
__device__ float times(float a, float b) { return __fmul_rn(a, b); }
__device__ double times(double a, double b) { return __dmul_rn(a, b); }

// The value at an offset, interpolated along the axes from AXIS on.
template <int AXIS> __device__ Work sample(const Value* tile, const Neighbours* neighbours, long long offset) {
    if constexpr (AXIS == RANK) {
        return tile[offset];
    } else {
        const Work below = sample<AXIS + 1>(tile, neighbours, offset + neighbours[AXIS].below);
        if constexpr (INTERPOLATED >> AXIS & 1) {
            const Work above = sample<AXIS + 1>(tile, neighbours, offset + neighbours[AXIS].above);
            if (IS_FLOAT && isinf(below)) return below + above;  // An infinity would cancel itself.
            return times(above - below, neighbours[AXIS].weight) + below;
        }
        return below;
    }
}

extern "C" __global__ void affine(const Axis* axes, const Value* tile, Value* result, long long size, Value outside) {
    const long long element = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (element >= size) return;
    double index[RANK];
    long long rest = element;
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; axis--) {
        index[axis] = axes[axis].result_start + rest % axes[axis].result_length;
        rest /= axes[axis].result_length;
    }
    Neighbours neighbours[RANK];
    bool is_inside = true;
    long long stride = 1;
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; axis--) {
        const Axis& own = axes[axis];
        double place = own.offset;
#pragma unroll
        for (int other = 0; other < RANK; other++) place += times(index[other], own.factors[other]);
        const double within = fmin(fmax(place, 0.), own.input_length - 1.), below = floor(within + (ORDER ? 0 : 0.5));
        is_inside &= within == place;
        neighbours[axis].below = ((long long)below - own.tile_start) * stride;
        neighbours[axis].above = ((long long)ceil(within) - own.tile_start) * stride;
        neighbours[axis].weight = within - below;
        stride *= own.tile_length;
    }
    result[element] = HAS_OUTSIDE && !is_inside ? outside : finish(sample<0>(tile, neighbours, 0));
}
