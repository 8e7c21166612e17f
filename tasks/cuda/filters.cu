// Filters that read and write the stored types, with neighbouring pointwise steps folded in.
//
// The prelude defines the types In, Value and Out; before(In) -> Value, and after(), which gives Out; and one of
// POINTWISE, SEPARABLE or MEDIAN. For a filter it also gives the window NZ, NY, NX; MASKED and is_missing(Value);
// and finish(filtered, missing), which converts and marks the filter's result for after().
// Arrays are C-ordered (batch, z, y, x), and the input is longer than the output by the window less one.

#ifdef POINTWISE
// Applies the pointwise steps alone.
extern "C" __global__ void filter(const In* in, Out* out, long long count) {
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count;
         i += (long long)gridDim.x * blockDim.x)
        out[i] = after(before(in[i]));
}
#else

// Where a block of threads works.
struct Place {
    long long in, out;  // Offsets of the block's first element in the input and the output.
    int z, y, x;
};

// Finds this block's place, when the output is cut into boxes of dz x dy x dx.
__device__ Place locate(int depth, int height, int width, int dz, int dy, int dx) {
    const int columns = (width + dx - 1) / dx, rows = (height + dy - 1) / dy, layers = (depth + dz - 1) / dz;
    Place p;
    p.x = blockIdx.x % columns * dx;
    p.y = blockIdx.x / columns % rows * dy;
    p.z = blockIdx.x / columns / rows % layers * dz;
    const long long batch = blockIdx.x / columns / rows / layers;
    p.in = ((batch * (depth + NZ - 1) + p.z) * (height + NY - 1) + p.y) * (width + NX - 1) + p.x;
    p.out = ((batch * depth + p.z) * height + p.y) * width + p.x;
    return p;
}
#endif

#ifdef SEPARABLE
// The weighted sum of N terms, always in one order.
template <int N, typename Term>
__device__ __forceinline__ float weighted_sum(const float (&weights)[N], Term term) {
    float sum = __fmul_rn(weights[0], term(0));
#pragma unroll
    for (int k = 1; k < N; k++) sum = __fmaf_rn(weights[k], term(k), sum);
    return sum;
}

// Adds one more plane's value to the running sums along z, of which the last is then whole.
__device__ __forceinline__ void advance(float (&sums)[NZ], float value) {
#pragma unroll
    for (int k = NZ - 1; k > 0; k--) sums[k] = __fmaf_rn(WZ[k], value, sums[k - 1]);
    sums[0] = __fmul_rn(WZ[0], value);
}

// A weighted sum, corrected for the missing values of its window. `weight` is the filtered mask.
__device__ __forceinline__ float corrected(float sum, float weight, float centre) {
    if (!AVERAGES) return weight == 0.f ? sum : __fmaf_rn(centre, weight, sum);
    const float row = weighted_sum(WX, [](int) { return 1.f; });
    const float plane = weighted_sum(WY, [=](int) { return row; });
    const float all_valid = weighted_sum(WZ, [=](int) { return plane; });
    if (weight == all_valid) return sum;
    return __fmul_rn(weight > 0.f ? __fdiv_rn(sum, weight) : centre, GAIN);
}

// Filters four neighbouring values along x. `row` is aligned as a float4, and `term` maps each value of it.
template <typename Term>
__device__ __forceinline__ float4 four_sums(const float* row, Term term) {
    constexpr int QUADS = (NX + 3 + 3) / 4;
    float terms[4 * QUADS];
#pragma unroll
    for (int k = 0; k < QUADS; k++) {
        const float4 quad = ((const float4*)row)[k];
        terms[4 * k] = term(quad.x), terms[4 * k + 1] = term(quad.y);
        terms[4 * k + 2] = term(quad.z), terms[4 * k + 3] = term(quad.w);
    }
    const auto sum = [&](int x) { return weighted_sum(WX, [&](int k) { return terms[x + k]; }); };
    return make_float4(sum(0), sum(1), sum(2), sum(3));
}

// If a small window leaves the registers for it, a second block works while the first waits.
constexpr int RESIDENT_BLOCKS = NZ * (1 + MASKED) <= 17 && NY <= 17 && NX <= 17 ? 2 : 1;

// A block of 32 x 8 threads sweeps a column along z. It filters each plane along x and y in shared
// memory, and keeps the running sums along z in registers, so no float ever goes to global memory.
// The prelude also gives ROWS, DEPTH, the weights WZ, WY, WX, and AVERAGES and GAIN: whether no weight is negative,
// and then their sum.
//
// With MASKED, a missing value counts as 0, and the mask is filtered beside the values to correct for that.
// An average filters the mask of the valid values, and a difference that of the missing ones.
extern "C" __global__ void __launch_bounds__(256, RESIDENT_BLOCKS) filter(
    const In* in, Out* out, int depth, int height, int width
) {
    constexpr int TALL = 8 * ROWS + NY - 1, WIDE = (32 + NX - 1 + 3) / 4 * 4, LOADS = (TALL * WIDE + 255) / 256;
    __shared__ __align__(16) float plane[TALL * WIDE], across[TALL * 32], mask_across[MASKED ? TALL * 32 : 4];
    const Place p = locate(depth, height, width, DEPTH, 8 * ROWS, 32);
    const int tx = threadIdx.x, ty = threadIdx.y, thread = ty * 32 + tx;
    const int pitch = width + NX - 1, lines = height + NY - 1;
    const int planes = (depth - p.z < DEPTH ? depth - p.z : DEPTH) + NZ - 1;
    const float gap = __uint_as_float(0x7fc00000u);  // In `plane`, a missing value is NaN.
    float sums[ROWS][NZ] = {}, mask_sums[ROWS][NZ] = {};

    // Each plane is fetched into registers while the one before it is filtered. What lies beyond the tile reaches no
    // output.
    In fetched[LOADS] = {};
    const auto fetch = [&](const In* source) {
#pragma unroll
        for (int k = 0; k < LOADS; k++) {
            const int i = thread + 256 * k, y = i / WIDE, x = i % WIDE;
            if (i < TALL * WIDE && p.y + y < lines && p.x + x < pitch) fetched[k] = source[(long long)y * pitch + x];
        }
    };
    fetch(in + p.in);
    for (int z = 0; z < planes; z++) {
        const In* source = in + p.in + (long long)z * lines * pitch;
#pragma unroll
        for (int k = 0; k < LOADS; k++) {
            const Value value = before(fetched[k]);
            if (thread + 256 * k < TALL * WIDE) plane[thread + 256 * k] = is_missing(value) ? gap : (float)value;
        }
        if (z + 1 < planes) fetch(source + (long long)lines * pitch);
        __syncthreads();
        for (int quad = thread; quad < TALL * 8; quad += 256) {
            const float* row = plane + quad / 8 * WIDE + quad % 8 * 4;
            ((float4*)across)[quad] =
                four_sums(row, [](float value) { return MASKED && value != value ? 0.f : value; });
            if (MASKED)
                ((float4*)mask_across)[quad] =
                    four_sums(row, [](float value) { return (value == value) == AVERAGES ? 1.f : 0.f; });
        }
        __syncthreads();
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const int y = ty * ROWS + r;
            advance(sums[r], weighted_sum(WY, [&](int k) { return across[(y + k) * 32 + tx]; }));
            if (MASKED) advance(mask_sums[r], weighted_sum(WY, [&](int k) { return mask_across[(y + k) * 32 + tx]; }));
            if (z < NZ - 1 || p.y + y >= height || p.x + tx >= width) continue;
            float sum = sums[r][NZ - 1];
            bool missing = false;
            if (MASKED) {
                const long long behind = NZ - 1 - NZ / 2;  // The centre's plane was read so many planes ago.
                const Value centre = before(source[(y + NY / 2 - behind * lines) * pitch + tx + NX / 2]);
                missing = is_missing(centre);
                sum = corrected(sum, mask_sums[r][NZ - 1], (float)centre);
            }
            out[p.out + ((long long)(z - NZ + 1) * height + y) * width + tx] = after(finish(sum, missing));
        }
    }
}
#endif

#ifdef MEDIAN
// `key` maps a value to an unsigned integer, and `unkey` maps it back. Keys order as their values do, with NaN last.
template <typename T>
__device__ unsigned key(T value) { return T(-1) < T(0) ? (unsigned)(int)value ^ 0x80000000u : (unsigned)value; }
__device__ unsigned key(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0xffffffffu : bits >> 31 ? ~bits : bits | 0x80000000u;
}
template <typename T>
__device__ void unkey(unsigned k, T& value) { value = T(-1) < T(0) ? (T)(int)(k ^ 0x80000000u) : (T)k; }
__device__ void unkey(unsigned k, float& value) { value = __uint_as_float(k >> 31 ? k & 0x7fffffffu : ~k); }

// Each thread holds its window in registers and bisects between the least and the greatest key.
// Neighbouring values are close, so that takes far fewer steps than sorting.
extern "C" __global__ void __launch_bounds__(128) filter(const In* in, Out* out, int depth, int height, int width) {
    constexpr int COUNT = NZ * NY * NX;
    const Place p = locate(depth, height, width, 1, 4, 32);
    const int tx = threadIdx.x, ty = threadIdx.y;
    if (p.y + ty >= height || p.x + tx >= width) return;
    const long long pitch = width + NX - 1, lines = height + NY - 1;
    const In* source = in + p.in + ty * pitch + tx;
    unsigned keys[COUNT], low = 0xffffffffu, high = 0;
    int valid = 0;
    bool missing = false;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const Value value = before(source[(i / (NY * NX) * lines + i / NX % NY) * pitch + i % NX]);
        const bool gap = is_missing(value);
        keys[i] = gap ? 0xffffffffu : key(value);  // Above every `middle` below, so a missing value is never counted.
        low = keys[i] < low ? keys[i] : low;
        high = !gap && keys[i] > high ? keys[i] : high;
        valid += !gap;
        if (i == (NZ / 2 * NY + NY / 2) * NX + NX / 2) missing = gap;
    }
    while (low < high) {
        const unsigned middle = low + (high - low) / 2;
        int count = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) count += keys[i] <= middle;
        if (count > valid / 2) high = middle;
        else low = middle + 1;
    }
    Value median;
    unkey(low, median);
    out[p.out + (long long)ty * width + tx] = after(finish(median, missing));
}
#endif
