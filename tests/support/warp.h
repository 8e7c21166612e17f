// Runs CUDA kernels whose blocks are one warp on the host, so that they can be tested without a GPU.
//
// Each lane has a stack of its own, and runs until it meets a warp-wide call. With `lanes_backwards` the lanes take
// their turns in the other order, which changes the result of a kernel that lacks a __syncwarp.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <functional>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

using std::max;
using std::min;

static struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace warp {
constexpr unsigned LANES = 32, STACK_BYTES = 1 << 16;
static bool lanes_backwards;
static std::function<void()> kernel;
static jmp_buf launcher, lanes[LANES];
static unsigned long long offered[2][LANES];  // The lanes that go first may be one call ahead.
static unsigned calls[LANES], turn;

static unsigned lane_at(unsigned place) { return lanes_backwards ? LANES - 1 - place : place; }

static void next_turn() {
    threadIdx.x = lane_at(turn = (turn + 1) % LANES);
    _longjmp(lanes[threadIdx.x], 1);
}

// Offers a value, and returns those of all the lanes.
static const unsigned long long* exchange(unsigned long long value) {
    offered[++calls[threadIdx.x] % 2][threadIdx.x] = value;
    if (!_setjmp(lanes[threadIdx.x])) next_turn();
    return offered[calls[threadIdx.x] % 2];
}

static void run_lane() {
    if (!_setjmp(lanes[threadIdx.x])) _longjmp(launcher, 1);
    kernel();
    if (calls[threadIdx.x] != calls[lane_at(0)]) abort();  // The lanes have made different calls.
    if (turn == LANES - 1) _longjmp(launcher, 1);
    next_turn();
}

// Runs the blocks of a kernel one after another.
static void launch(unsigned blocks, std::function<void()> body) {
    static char stacks[LANES][STACK_BYTES];
    static ucontext_t context;
    kernel = body, gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (threadIdx.x = 0; threadIdx.x < LANES; threadIdx.x++) {
            calls[threadIdx.x] = 0;
            getcontext(&context);
            context.uc_stack.ss_sp = stacks[threadIdx.x], context.uc_stack.ss_size = STACK_BYTES;
            makecontext(&context, run_lane, 0);
            if (!_setjmp(launcher)) setcontext(&context);
        }
        turn = LANES - 1;
        if (!_setjmp(launcher)) next_turn();
    }
}
}  // namespace warp

static void __syncwarp() { warp::exchange(0); }

template <typename T>
T __shfl_sync(unsigned, T value, unsigned lane) { return warp::exchange(value)[lane % warp::LANES]; }

template <typename T>
T __shfl_up_sync(unsigned all, T value, unsigned by) {
    return __shfl_sync(all, value, threadIdx.x >= by ? threadIdx.x - by : threadIdx.x);
}

template <typename T>
T __shfl_down_sync(unsigned all, T value, unsigned by) {
    return __shfl_sync(all, value, threadIdx.x + by < warp::LANES ? threadIdx.x + by : threadIdx.x);
}

template <typename T>
T __shfl_xor_sync(unsigned all, T value, unsigned mask) { return __shfl_sync(all, value, threadIdx.x ^ mask); }

static unsigned __ballot_sync(unsigned, bool vote) {
    const unsigned long long* votes = warp::exchange(vote);
    unsigned bits = 0;
    for (unsigned lane = 0; lane < warp::LANES; lane++) bits |= votes[lane] << lane;
    return bits;
}

static int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
static int __ffs(unsigned value) { return __builtin_ffs(value); }
static int __ffsll(unsigned long long value) { return __builtin_ffsll(value); }
static unsigned __brev(unsigned value) {
    unsigned reversed = 0;
    for (int bit = 0; bit < 32; bit++) reversed |= (value >> bit & 1) << (31 - bit);
    return reversed;
}

static int __popc(unsigned value) { return __builtin_popcount(value); }
static void atomicAdd(unsigned* at, unsigned value) { *at += value; }
static void atomicOr(unsigned* at, unsigned value) { *at |= value; }
static void atomicMax(unsigned* at, unsigned value) { *at = max(*at, value); }
