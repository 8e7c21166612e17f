// Decodes and encodes many chunks in one call, with the Blosc and zstd libraries inside numcodecs. See codecs.py.

#include "native.h"

enum { NONE, BLOSC, ZSTD };
enum { BLOSC_VERSION = 2, CRC32C_BYTES = 4 };
enum { ZSTD_LEVEL = 100, ZSTD_CHECKSUM = 201 };  // Parameters, as in zstd.h.

// The libraries' functions, as in blosc.h and zstd.h. They must match _FUNCTIONS in codecs.py.
typedef struct {
    int (*compress)(int, int, size_t, size_t, const void*, void*, size_t, const char*, size_t, int);
    int (*decompress)(const void*, void*, size_t, int);
} Blosc;

typedef struct {
    void* (*new_encoder)(void);
    size_t (*set_parameter)(void*, int, int);
    size_t (*compress)(void*, void*, size_t, const void*, size_t);
    size_t (*free_encoder)(void*);
    void* (*new_decoder)(void);
    size_t (*decompress)(void*, void*, size_t, const void*, size_t);
    size_t (*free_decoder)(void*);
} Zstd;

// How an array's chunks are stored. It must match BatchCodec in codecs.py.
typedef struct {
    int64_t kind;
    const void* functions;  // A Blosc or a Zstd.
    int64_t size;           // Of a decoded chunk.
    int64_t has_crc32c;
    int64_t level, has_checksum, shuffle, typesize, blocksize;
    const char* cname;
} BatchCodec;

// Whether these bytes are one whole Blosc frame of `size` bytes. c-blosc itself trusts the sizes in the header.
static int is_blosc_frame(const uint8_t* frame, int64_t length, int64_t size) {
    if (length < BLOSC_HEADER_BYTES || frame[0] != BLOSC_VERSION || !frame[3]) return 0;
    const uint32_t blocksize = load32(frame + 8);
    return load32(frame + 4) == size && blocksize && !(blocksize >> 31) && load32(frame + 12) == length;
}

// Decodes one chunk. Returns 0 unless its bytes are sound, and fill `plain` exactly.
static int decode(const BatchCodec* codec, void* decoder, const uint8_t* bytes, int64_t length, void* plain) {
    const Blosc* blosc = codec->functions;
    const Zstd* zstd = codec->functions;
    const int64_t size = codec->size;
    if (codec->has_crc32c) {
        if ((length -= CRC32C_BYTES) < 0 || tw_crc32c(bytes, length) != load32(bytes + length)) return 0;
    }
    if (codec->kind == BLOSC)
        return is_blosc_frame(bytes, length, size) && blosc->decompress(bytes, plain, size, 1) == size;
    if (codec->kind == ZSTD) {
        if (length < 4 || load32(bytes) != ZSTD_MAGIC) return 0;
        return zstd->decompress(decoder, plain, size, bytes, length) == (size_t)size;
    }
    if (length == size) memcpy(plain, bytes, size);
    return length == size;
}

// Decodes chunks that lie in a buffer, each to its address, and marks those that it has decoded.
void tw_decode_chunks(
    const BatchCodec* codec, const Chunk* chunks, int64_t count, const uint8_t* buffer, void* const* plain,
    uint8_t* decoded
) {
    const Zstd* zstd = codec->functions;
    void* decoder = NULL;
    if (codec->kind == ZSTD && !(decoder = zstd->new_decoder())) return;
    for (int64_t place = 0; place < count; place++)
        decoded[place] = decode(codec, decoder, buffer + chunks[place].offset, chunks[place].length, plain[place]);
    if (decoder) zstd->free_decoder(decoder);
}

// Encodes one chunk into `room` bytes, and returns its length. That is not positive after an error.
static int64_t encode(const BatchCodec* codec, void* encoder, const void* plain, uint8_t* bytes, int64_t room) {
    const Blosc* blosc = codec->functions;
    const Zstd* zstd = codec->functions;
    const int64_t size = codec->size;
    if (codec->kind == ZSTD) return zstd->compress(encoder, bytes, room, plain, size);  // Its errors are negative.
    if (codec->kind == BLOSC) {
        room = size + BLOSC_HEADER_BYTES;  // Given more, Blosc would let a chunk grow rather than store it as it is.
        return blosc->compress(
            codec->level, codec->shuffle, codec->typesize, size, plain, bytes, room, codec->cname, codec->blocksize, 1
        );
    }
    memcpy(bytes, plain, size);
    return size;
}

// Encodes the chunks at these addresses end to end, into a buffer that has `room` bytes for each, and notes their
// lengths. Returns how many come before the first error.
int64_t tw_encode_chunks(
    const BatchCodec* codec, const void* const* plain, int64_t count, uint8_t* buffer, int64_t room, int64_t* lengths
) {
    const Zstd* zstd = codec->functions;
    void* encoder = NULL;
    if (codec->kind == ZSTD) {
        if (!(encoder = zstd->new_encoder())) return 0;
        if ((int64_t)zstd->set_parameter(encoder, ZSTD_CHECKSUM, codec->has_checksum) < 0) count = 0;
        zstd->set_parameter(encoder, ZSTD_LEVEL, codec->level);  // It clamps a level that is out of range.
    }
    int64_t done = 0;
    while (done < count && (lengths[done] = encode(codec, encoder, plain[done], buffer, room)) > 0)
        buffer += lengths[done++];
    if (encoder) zstd->free_encoder(encoder);
    return done;
}
