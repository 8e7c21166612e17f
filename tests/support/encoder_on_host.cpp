// One of the GPU's encoders, for one frame on the host. The compiler is given its file as KERNELS.

#include <vector>

#include "warp.h"
#include KERNELS

// Returns the frame's length.
extern "C" long long encode(
    const Byte* from, long long size, Byte* to, const Strides* strides, bool with_checksum, bool backwards
) {
    const Frame frame = {from, to, size};
    const unsigned blocks = (size + BLOCK_BYTES - 1) / BLOCK_BYTES, warps = min(blocks, 2u);
    const unsigned pitch = (min<long long>(size, BLOCK_BYTES) + 15) / 16 * 16;
    std::vector<Byte> work(2 * pitch * warps, backwards ? 0xff : 0), slots(pitch * blocks, backwards ? 0xff : 0);
    std::vector<unsigned> lengths(blocks);
    long long length = 0;
    unsigned sum = 0;
    warp::lanes_backwards = backwards;
    warp::launch(warps, [&] {
        compress(&frame, blocks, pitch, slots.data(), lengths.data(), blocks, strides, work.data());
    });
    if (with_checksum) warp::launch(1, [&] { checksum(&frame, &sum); });
    warp::launch(blocks, [&] {
        assemble(&frame, blocks, pitch, slots.data(), lengths.data(), with_checksum ? &sum : nullptr, &length);
    });
    return length;
}
