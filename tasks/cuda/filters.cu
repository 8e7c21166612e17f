// Filters that read and write the stored types, with neighbouring pointwise steps folded in.
//
// The prelude defines the types In, Value and Out; before(In) -> Value and after(Value or float) -> Out;
// the window NZ, NY, NX; and one of POINTWISE, SEPARABLE or MEDIAN.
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
// A block of 32 x 8 threads sweeps a column along z. It filters each plane along x and y in shared
// memory, and keeps the running sums along z in registers, so no float ever goes to global memory.
// The prelude also gives ROWS, DEPTH, and the weights WZ, WY, WX.
extern "C" __global__ void __launch_bounds__(256) filter(const In* in, Out* out, int depth, int height, int width) {
    constexpr int TALL = 8 * ROWS + NY - 1, WIDE = 32 + NX - 1, LOADS = (TALL * WIDE + 255) / 256;
    __shared__ float plane[TALL * WIDE], across[TALL * 32];
    const Place p = locate(depth, height, width, DEPTH, 8 * ROWS, 32);
    const int tx = threadIdx.x, ty = threadIdx.y, thread = ty * 32 + tx;
    const int pitch = width + NX - 1, lines = height + NY - 1;
    const int planes = (depth - p.z < DEPTH ? depth - p.z : DEPTH) + NZ - 1;
    float sums[ROWS][NZ] = {};

    for (int z = 0; z < planes; z++) {
        const In* source = in + p.in + (long long)z * lines * pitch;
#pragma unroll
        for (int k = 0; k < LOADS; k++) {
            const int i = thread + 256 * k, y = i / WIDE, x = i % WIDE;
            if (i < TALL * WIDE)
                plane[i] = p.y + y < lines && p.x + x < pitch ? (float)before(source[(long long)y * pitch + x]) : 0.f;
        }
        __syncthreads();
        for (int y = ty; y < TALL; y += 8) {
            float sum = __fmul_rn(WX[0], plane[y * WIDE + tx]);
#pragma unroll
            for (int k = 1; k < NX; k++) sum = __fmaf_rn(WX[k], plane[y * WIDE + tx + k], sum);
            across[y * 32 + tx] = sum;
        }
        __syncthreads();
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const int y = ty * ROWS + r;
            float sum = __fmul_rn(WY[0], across[y * 32 + tx]);
#pragma unroll
            for (int k = 1; k < NY; k++) sum = __fmaf_rn(WY[k], across[(y + k) * 32 + tx], sum);
#pragma unroll
            for (int k = NZ - 1; k > 0; k--) sums[r][k] = __fmaf_rn(WZ[k], sum, sums[r][k - 1]);
            sums[r][0] = __fmul_rn(WZ[0], sum);
            if (z >= NZ - 1 && p.y + y < height && p.x + tx < width)
                out[p.out + ((long long)(z - NZ + 1) * height + y) * width + tx] = after(sums[r][NZ - 1]);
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
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        keys[i] = key(before(source[(i / (NY * NX) * lines + i / NX % NY) * pitch + i % NX]));
        low = keys[i] < low ? keys[i] : low;
        high = keys[i] > high ? keys[i] : high;
    }
    while (low < high) {
        const unsigned middle = low + (high - low) / 2;
        int count = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) count += keys[i] <= middle;
        if (count > COUNT / 2) high = middle;
        else low = middle + 1;
    }
    Value median;
    unkey(low, median);
    out[p.out + (long long)ty * width + tx] = after(median);
}
#endif
