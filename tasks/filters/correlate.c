/* Weighted sums over a flat array, for the linear filters on a CPU.
 *
 * Each sum is taken in one fixed order, so it has the same bits on every processor and in every tile.
 * A tap is an offset from a result's index to a value that counts for it. Taps of equal weight are a group, whose
 * values are added up first and then multiplied once.
 */

#include <stdint.h>

/* Compiles a function both with and without AVX2. The loader picks the one that suits the processor. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

/* An unrolled loop of i from 0 up to COUNT. */
#define EACH(COUNT) _Pragma("GCC unroll 6") for (int i = 0; i < COUNT; i++)

/* Computes results from index `at` on, COUNT of type V at a time, for as long as that many are left.
 * The taps of group g are the offsets from ends[g - 1] up to ends[g]. */
#define SUMS(V, COUNT)                                                                              \
    for (int64_t step = COUNT * sizeof(V) / sizeof *result; at + step <= length; at += step) {      \
        V total[COUNT] = {0}, partial[COUNT];                                                       \
        for (int64_t g = 0, tap = 0; g < groups; g++) {                                             \
            EACH(COUNT) partial[i] = ((const V *)(values + at + offsets[tap]))[i];                  \
            _Pragma("GCC unroll 1") while (++tap < ends[g])                                         \
                EACH(COUNT) partial[i] += ((const V *)(values + at + offsets[tap]))[i];             \
            EACH(COUNT) total[i] += partial[i] * weights[g];                                        \
        }                                                                                           \
        EACH(COUNT) ((V *)(result + at))[i] = total[i];                                             \
    }

/* Defines a function that fills `length` results of type T: six vectors at a time, and then the rest one by one. */
#define CORRELATE(NAME, T)                                                                          \
    FOR_EACH_PROCESSOR void NAME(const T *values, T *result, const T *weights, const int64_t *ends, \
                                 const int64_t *offsets, int64_t groups, int64_t length) {          \
        typedef T Vector __attribute__((vector_size(32), aligned(sizeof(T)), may_alias));           \
        int64_t at = 0;                                                                             \
        SUMS(Vector, 6)                                                                             \
        SUMS(T, 1)                                                                                  \
    }

CORRELATE(correlate_float32, float)
CORRELATE(correlate_float64, double)
