// The checksums of gzip and zlib. Each lane takes a part of the bytes. It follows bits.cuh.

constexpr unsigned CRC_POLYNOMIAL = 0xedb88320, ADLER_MODULUS = 65521;

__device__ inline unsigned swapped(unsigned word) {
    return word << 24 | (word & 0xff00) << 8 | (word >> 8 & 0xff00) | word >> 24;
}

// The following three work on polynomials modulo CRC-32's, whose highest bit is the constant term.
__device__ inline unsigned times_x(unsigned a) { return a >> 1 ^ (a & 1 ? CRC_POLYNOMIAL : 0); }

__device__ inline unsigned product(unsigned a, unsigned b) {
    unsigned result = 0;
    for (; b; b <<= 1, a = times_x(a)) result ^= b >> 31 ? a : 0;
    return result;
}

// What a CRC's register becomes over so many zero bytes.
__device__ inline unsigned after_zeros(unsigned crc, unsigned count) {
    for (unsigned power = 1u << (31 - 8); count; count >>= 1, power = product(power, power))
        if (count & 1) crc = product(crc, power);
    return crc;
}

// The CRC-32 of `size` bytes, found by the whole warp.
__device__ unsigned crc_32(const Byte* bytes, unsigned size) {
    __shared__ unsigned tables[8][256];  // For each of 8 places from a word's end, what each byte there adds.
    for (unsigned byte = threadIdx.x; byte < 256; byte += WARP)
        for (unsigned place = 0, crc = byte; place < 8; tables[place++][byte] = crc)
            for (unsigned bit = 0; bit < 8; bit++) crc = times_x(crc);
    __syncwarp();
    const unsigned part = (size / WARP + 8) / 8 * 8, stop = min((threadIdx.x + 1) * part, size);
    unsigned crc = threadIdx.x ? 0 : ~0u, at = min(threadIdx.x * part, size);
#pragma unroll 4
    for (; at + 8 <= stop; at += 8) {
        const Word word = load(bytes + at) ^ crc;
        crc = 0;
#pragma unroll
        for (unsigned i = 0; i < 8; i++) crc ^= tables[7 - i][word >> 8 * i & 255];
    }
    for (; at < stop; at++) crc = crc >> 8 ^ tables[0][(crc ^ bytes[at]) & 255];
    crc = after_zeros(crc, size - stop);
    for (unsigned step = 1; step < WARP; step *= 2) crc ^= __shfl_xor_sync(ALL, crc, step);
    return ~crc;
}

// The Adler-32 of `size` bytes, found by the whole warp. Its second sum has each byte once for each byte from it on.
__device__ unsigned adler_32(const Byte* bytes, unsigned size) {
    Word sum = 0, weighted = 0;  // A lane's bytes of up to 1 GiB cannot overflow them.
#pragma unroll 8
    for (unsigned at = 8 * threadIdx.x; at + 8 <= size; at += 8 * WARP) {
        const Word word = load(bytes + at);
        unsigned of_word = 0, moment = 0;
#pragma unroll
        for (unsigned i = 0; i < 8; i++) of_word += word >> 8 * i & 255, moment += i * (word >> 8 * i & 255);
        sum += of_word, weighted += (Word)(size - at) * of_word - moment;
    }
    if (const unsigned at = size / 8 * 8 + threadIdx.x; at < size)
        sum += bytes[at], weighted += (size - at) * bytes[at];
    unsigned low = sum % ADLER_MODULUS, high = weighted % ADLER_MODULUS;
    for (unsigned step = 1; step < WARP; step *= 2)
        low += __shfl_xor_sync(ALL, low, step), high += __shfl_xor_sync(ALL, high, step);
    return (size + high) % ADLER_MODULUS << 16 | (1 + low) % ADLER_MODULUS;
}
