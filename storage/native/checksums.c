// The 64-bit XXH3 with its default secret and no seed, and CRC32C, from their specifications.

#include "native.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

enum { STRIPE = 64, STRIPES_PER_BLOCK = 16, BLOCK = STRIPE * STRIPES_PER_BLOCK };

static const uint64_t PRIME32_1 = 0x9E3779B1, PRIME32_2 = 0x85EBCA77, PRIME32_3 = 0xC2B2AE3D;
static const uint64_t PRIME64_1 = 0x9E3779B185EBCA87, PRIME64_2 = 0xC2B2AE3D27D4EB4F, PRIME64_3 = 0x165667B19E3779F9;
static const uint64_t PRIME64_4 = 0x85EBCA77C2B2AE63, PRIME64_5 = 0x27D4EB2F165667C5;
static const uint64_t MIX_1 = 0x165667919E3779F9, MIX_2 = 0x9FB21C651E98DF25;
static const uint8_t SECRET[192] = {
    0xb8, 0xfe, 0x6c, 0x39, 0x23, 0xa4, 0x4b, 0xbe, 0x7c, 0x01, 0x81, 0x2c, 0xf7, 0x21, 0xad, 0x1c,
    0xde, 0xd4, 0x6d, 0xe9, 0x83, 0x90, 0x97, 0xdb, 0x72, 0x40, 0xa4, 0xa4, 0xb7, 0xb3, 0x67, 0x1f,
    0xcb, 0x79, 0xe6, 0x4e, 0xcc, 0xc0, 0xe5, 0x78, 0x82, 0x5a, 0xd0, 0x7d, 0xcc, 0xff, 0x72, 0x21,
    0xb8, 0x08, 0x46, 0x74, 0xf7, 0x43, 0x24, 0x8e, 0xe0, 0x35, 0x90, 0xe6, 0x81, 0x3a, 0x26, 0x4c,
    0x3c, 0x28, 0x52, 0xbb, 0x91, 0xc3, 0x00, 0xcb, 0x88, 0xd0, 0x65, 0x8b, 0x1b, 0x53, 0x2e, 0xa3,
    0x71, 0x64, 0x48, 0x97, 0xa2, 0x0d, 0xf9, 0x4e, 0x38, 0x19, 0xef, 0x46, 0xa9, 0xde, 0xac, 0xd8,
    0xa8, 0xfa, 0x76, 0x3f, 0xe3, 0x9c, 0x34, 0x3f, 0xf9, 0xdc, 0xbb, 0xc7, 0xc7, 0x0b, 0x4f, 0x1d,
    0x8a, 0x51, 0xe0, 0x4b, 0xcd, 0xb4, 0x59, 0x31, 0xc8, 0x9f, 0x7e, 0xc9, 0xd9, 0x78, 0x73, 0x64,
    0xea, 0xc5, 0xac, 0x83, 0x34, 0xd3, 0xeb, 0xc3, 0xc5, 0x81, 0xa0, 0xff, 0xfa, 0x13, 0x63, 0xeb,
    0x17, 0x0d, 0xdd, 0x51, 0xb7, 0xf0, 0xda, 0x49, 0xd3, 0x16, 0x55, 0x26, 0x29, 0xd4, 0x68, 0x9e,
    0x2b, 0x16, 0xbe, 0x58, 0x7d, 0x47, 0xa1, 0xfc, 0x8f, 0xf8, 0xb8, 0xd1, 0x7a, 0xd0, 0x31, 0xce,
    0x45, 0xcb, 0x3a, 0x8f, 0x95, 0x16, 0x04, 0x28, 0xaf, 0xd7, 0xfb, 0xca, 0xbb, 0x4b, 0x40, 0x7e,
};

static uint64_t rotated(uint64_t value, int by) { return value << by | value >> (64 - by); }

static uint64_t folded_product(uint64_t a, uint64_t b) {
    const unsigned __int128 product = (unsigned __int128)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static uint64_t mixed(const void* words, const uint8_t* secret) {
    return folded_product(load64(words) ^ load64(secret), load64((const char*)words + 8) ^ load64(secret + 8));
}

static uint64_t avalanche(uint64_t hash) {
    hash = (hash ^ hash >> 37) * MIX_1;
    return hash ^ hash >> 32;
}

static uint64_t secret_pair(int at) { return load64(SECRET + at) ^ load64(SECRET + at + 8); }

// The hash of up to 16 bytes.
static uint64_t hash_short(const uint8_t* data, size_t size) {
    if (size > 8) {
        const uint64_t low = load64(data) ^ secret_pair(24), high = load64(data + size - 8) ^ secret_pair(40);
        return avalanche(size + __builtin_bswap64(low) + high + folded_product(low, high));
    }
    if (size > 3) {
        uint64_t hash = (load32(data + size - 4) | (uint64_t)load32(data) << 32) ^ secret_pair(8);
        hash = (hash ^ rotated(hash, 49) ^ rotated(hash, 24)) * MIX_2;
        hash = (hash ^ ((hash >> 35) + size)) * MIX_2;
        return hash ^ hash >> 28;
    }
    uint64_t hash = secret_pair(56);
    if (size) {
        const uint32_t bytes = data[size - 1] | size << 8 | data[0] << 16 | (uint32_t)data[size / 2] << 24;
        hash = bytes ^ load32(SECRET) ^ load32(SECRET + 4);
    }
    hash = (hash ^ hash >> 33) * PRIME64_2;
    hash = (hash ^ hash >> 29) * PRIME64_3;
    return hash ^ hash >> 32;
}

// The hash of 17 to 240 bytes.
static uint64_t hash_medium(const uint8_t* data, size_t size) {
    uint64_t hash = size * PRIME64_1;
    if (size <= 128) {
        for (size_t i = 0; i <= (size - 1) / 32; i++)
            hash += mixed(data + 16 * i, SECRET + 32 * i) + mixed(data + size - 16 * (i + 1), SECRET + 32 * i + 16);
        return avalanche(hash);
    }
    for (size_t i = 0; i < 8; i++) hash += mixed(data + 16 * i, SECRET + 16 * i);
    hash = avalanche(hash);
    for (size_t i = 8; i < size / 16; i++) hash += mixed(data + 16 * i, SECRET + 16 * (i - 8) + 3);
    return avalanche(hash + mixed(data + size - 16, SECRET + 119));
}

// Adds stripes to the accumulators. Each word's own sum goes to its neighbour, once, so that the loop vectorises.
WIDEST_VECTORS
static void accumulate(uint64_t* accumulators, const uint8_t* data, size_t stripes, const uint8_t* secret) {
    uint64_t products[8] = {0}, sums[8] = {0};
    for (size_t stripe = 0; stripe < stripes; stripe++)
#pragma GCC unroll 1
        for (int i = 0; i < 8; i++) {
            const uint64_t word = load64(data + STRIPE * stripe + 8 * i);
            const uint64_t keyed = word ^ load64(secret + 8 * (stripe + i));
            sums[i] += word;
            products[i] += (uint64_t)(uint32_t)keyed * (uint32_t)(keyed >> 32);
        }
    for (int i = 0; i < 8; i++) accumulators[i] += products[i] + sums[i ^ 1];
}

Xxh3 tw_xxh3_begin(const uint8_t* data) {
    return (Xxh3){data, 0, {PRIME32_3, PRIME64_1, PRIME64_2, PRIME64_3, PRIME64_4, PRIME32_2, PRIME64_5, PRIME32_1}};
}

// Takes in whole blocks: each one's stripes, and then a scrambling of the accumulators.
static void take_blocks(uint64_t* accumulators, const uint8_t* data, size_t blocks) {
    for (; blocks; blocks--, data += BLOCK) {
        accumulate(accumulators, data, STRIPES_PER_BLOCK, SECRET);
        for (int i = 0; i < 8; i++)
            accumulators[i] = (accumulators[i] ^ accumulators[i] >> 47 ^ load64(SECRET + 128 + 8 * i)) * PRIME32_1;
    }
}

#ifdef __x86_64__
typedef uint64_t Words __attribute__((vector_size(STRIPE), aligned(1), may_alias));

// The products of the words' lower halves. Compilers take three multiplications for that.
__attribute__((target("avx512f"))) static inline Words low_products(Words a, Words b) {
    return (Words)_mm512_mul_epu32((__m512i)a, (__m512i)b);
}

// Does as `take_blocks`, with all the accumulators in one register.
__attribute__((target("avx512f"))) static void take_blocks_avx512(Words* state, const Words* stripes, size_t blocks) {
    const Words prime = (Words){0} + PRIME32_1;
    Words accumulators = *state;
    for (; blocks; blocks--, stripes += STRIPES_PER_BLOCK) {
        Words sums = {0};
        for (int stripe = 0; stripe < STRIPES_PER_BLOCK; stripe++) {
            const Words keyed = stripes[stripe] ^ *(const Words*)(SECRET + 8 * stripe);
            sums += stripes[stripe];
            accumulators += low_products(keyed, keyed >> 32);
        }
        accumulators += (Words){sums[1], sums[0], sums[3], sums[2], sums[5], sums[4], sums[7], sums[6]};
        accumulators ^= accumulators >> 47 ^ *(const Words*)(SECRET + 128);
        accumulators = low_products(accumulators, prime) + (low_products(accumulators >> 32, prime) << 32);
    }
    *state = accumulators;
}
#endif

// The last block is hashed in another way, so one is taken in only when a byte is known to follow it.
void tw_xxh3_advance(Xxh3* hash, size_t available) {
    const size_t blocks = available > hash->done ? (available - hash->done - 1) / BLOCK : 0;
    const uint8_t* data = hash->data + hash->done;
    hash->done += blocks * BLOCK;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) {
        take_blocks_avx512((Words*)hash->accumulators, (const Words*)data, blocks);
        return;
    }
#endif
    take_blocks(hash->accumulators, data, blocks);
}

uint64_t tw_xxh3_end(Xxh3* hash, size_t size) {
    if (size <= 240) return size <= 16 ? hash_short(hash->data, size) : hash_medium(hash->data, size);
    tw_xxh3_advance(hash, size);
    accumulate(hash->accumulators, hash->data + hash->done, (size - hash->done - 1) / STRIPE, SECRET);
    accumulate(hash->accumulators, hash->data + size - STRIPE, 1, SECRET + 121);
    uint64_t sum = size * PRIME64_1;
    for (int i = 0; i < 4; i++) sum += mixed(hash->accumulators + 2 * i, SECRET + 11 + 16 * i);
    return avalanche(sum);
}

uint64_t tw_xxh3(const uint8_t* data, size_t size) {
    Xxh3 hash = tw_xxh3_begin(data);
    return tw_xxh3_end(&hash, size);
}

// For each of 8 places from a word's end, what each byte there adds to the CRC.
static uint32_t crc_tables[8][256];

__attribute__((constructor)) static void fill_crc_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int place = 0; place < 8; place++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
            crc_tables[place][byte] = crc;
        }
    }
}

#ifdef __x86_64__
__attribute__((target("sse4.2"))) static uint32_t crc_by_instruction(uint64_t crc, const uint8_t* data, size_t words) {
    for (size_t i = 0; i < words; i++) crc = __builtin_ia32_crc32di(crc, load64(data + 8 * i));
    return crc;
}
#endif

uint32_t tw_crc32c(const uint8_t* data, size_t size) {
    uint32_t crc = ~0u;
    size_t done = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("sse4.2")) crc = crc_by_instruction(crc, data, size / 8), done = size / 8 * 8;
#endif
    for (; done + 8 <= size; done += 8) {
        const uint64_t word = load64(data + done) ^ crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= crc_tables[7 - i][word >> 8 * i & 255];
    }
    for (; done < size; done++) crc = crc >> 8 ^ crc_tables[0][(crc ^ data[done]) & 255];
    return ~crc;
}
