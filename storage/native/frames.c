// Checks the structure of stored chunks, and finds the streams in them that a GPU can decode. See frames.py.

#include "native.h"

enum { COPIED, LZ4, ZSTD, DEFLATE, BLOSC, GZIP, ZLIB };  // The codec of a stream, or from BLOSC on of a chunk.
enum { ZSTD_MAX_BLOCK = 128 << 10, ZSTD_HAS_CHECKSUM = 4, CHECKSUM_BYTES = 4 };
enum { RAW_BLOCK, RLE_BLOCK, COMPRESSED_BLOCK };
enum { BLOSC_LZ4 = 1, BLOSC_ZSTD = 4 };
enum { BYTE_SHUFFLE = 1, STORED = 2, BIT_SHUFFLE = 4, DELTA = 8, UNSPLIT = 16 };  // The flags of a Blosc header.

// The streams of a batch. Those beyond its room are only counted.
typedef struct {
    Stream* streams;
    int64_t count, room;
} Streams;

static void add(Streams* list, Stream stream) {
    if (list->count++ < list->room) list->streams[list->count - 1] = stream;
}

// Whether these bytes are one whole zstd frame of `size` bytes, with no dictionary.
// It may promise a checksum only if `has_checksum`, and that is not among the bytes.
static int is_zstd_frame(const uint8_t* frame, int64_t length, int64_t size, int has_checksum) {
    if (length < 6 || load32(frame) != ZSTD_MAGIC) return 0;
    if ((frame[4] & 15) != (has_checksum ? ZSTD_HAS_CHECKSUM : 0)) return 0;
    const int is_single_segment = frame[4] >> 5 & 1, width = frame[4] >> 6 ? 1 << (frame[4] >> 6) : is_single_segment;
    int64_t offset = 6 - is_single_segment + width;
    if (offset > length) return 0;
    uint64_t stated = 0;
    memcpy(&stated, frame + offset - width, width);
    if (width && stated + (width == 2 ? 256 : 0) != (uint64_t)size) return 0;

    int64_t least = 0, most = 0;  // The bounds on the content's size.
    for (int is_last = 0; !is_last;) {
        if (offset + 3 > length) return 0;
        const uint32_t header = frame[offset] | frame[offset + 1] << 8 | frame[offset + 2] << 16;
        const uint32_t kind = header >> 1 & 3, block = header >> 3;
        if (kind > COMPRESSED_BLOCK || block > ZSTD_MAX_BLOCK || (kind == COMPRESSED_BLOCK && block < 2)) return 0;
        is_last = header & 1;
        offset += 3 + (kind == RLE_BLOCK ? 1 : block);
        least += kind == COMPRESSED_BLOCK ? 0 : block;
        most += kind == COMPRESSED_BLOCK ? ZSTD_MAX_BLOCK : block;
    }
    return offset == length && least <= size && size <= most;
}

// Takes in a chunk that is one zstd frame. `whole` is a stream of all its bytes.
static int walk_zstd(const uint8_t* bytes, Stream whole, Frame* frame, Streams* list) {
    const int has_checksum = whole.length > 4 && bytes[4] & ZSTD_HAS_CHECKSUM;
    if (has_checksum) frame->checksum = load32(bytes + (whole.length -= CHECKSUM_BYTES));
    add(list, whole);
    return is_zstd_frame(bytes, whole.length, whole.size, has_checksum);
}

// Takes in a chunk that is one gzip or zlib stream. Only its header and its trailer can be checked here.
static int walk_deflate(const uint8_t* bytes, Stream whole, Frame* frame, Streams* list) {
    const int is_gzip = whole.codec == GZIP;
    const int64_t header = is_gzip ? 10 : 2, end = whole.length - (is_gzip ? 8 : 4);
    if (end <= header) return 0;
    frame->checksum = load32(bytes + end);
    add(list, (Stream){whole.chunk, whole.offset + header, end - header, 0, whole.size, DEFLATE});
    if (is_gzip) return load32(bytes) == 0x088b1f && load32(bytes + end + 4) == whole.size;  // With no optional field.
    return (bytes[0] & 0x8f) == 8 && !(bytes[1] & 0x20) && (bytes[0] << 8 | bytes[1]) % 31 == 0;  // With no dictionary.
}

// Takes in a chunk that is one Blosc frame: a header, the blocks' offsets, and each stream after its length.
static int walk_blosc(const uint8_t* bytes, Stream whole, Frame* frame, Streams* list) {
    const int64_t end = whole.length, size = whole.size;
    if (end < BLOSC_HEADER_BYTES || bytes[0] != 2 || load32(bytes + 4) != size || load32(bytes + 12) > end) return 0;
    const int64_t flags = bytes[2], typesize = bytes[3], blocksize = load32(bytes + 8), inner = flags >> 5;
    if (!typesize || !blocksize || blocksize >> 31) return 0;
    if (flags & STORED) {
        add(list, (Stream){whole.chunk, whole.offset + BLOSC_HEADER_BYTES, size, 0, size, COPIED});
        return BLOSC_HEADER_BYTES + size <= end;
    }
    const int64_t splits = flags & UNSPLIT || typesize > 16 || blocksize / typesize < 128 ? 1 : typesize;
    const int64_t blocks = (size + blocksize - 1) / blocksize, data_start = BLOSC_HEADER_BYTES + 4 * blocks;
    if ((inner != BLOSC_LZ4 && inner != BLOSC_ZSTD) || flags & DELTA) return 0;
    if (blocksize % splits || data_start > end) return 0;
    const int shuffles_bytes = flags & BYTE_SHUFFLE && typesize > 1;
    if (shuffles_bytes || flags & BIT_SHUFFLE)
        frame->typesize = typesize, frame->blocksize = blocksize, frame->bits = !shuffles_bytes;

    for (int64_t block = 0, done = 0; block < blocks; block++) {
        const int is_full = size - done >= blocksize;  // A last, short block is one stream.
        const int64_t content = is_full ? blocksize / splits : size - done;
        int64_t offset = load32(bytes + BLOSC_HEADER_BYTES + 4 * block);
        for (int64_t split = 0; split < (is_full ? splits : 1); split++) {
            if (offset < data_start || offset > end - 4) return 0;
            const int64_t length = load32(bytes + offset);
            offset += 4;
            if (!length || length > end - offset) return 0;
            const int64_t codec = length == content ? COPIED : inner == BLOSC_ZSTD ? ZSTD : LZ4;
            if (codec == ZSTD && !is_zstd_frame(bytes + offset, length, content, 0)) return 0;
            add(list, (Stream){whole.chunk, whole.offset + offset, length, done, content, codec});
            offset += length, done += content;
        }
    }
    return 1;
}

// Walks the chunks that lie in a buffer, each of which must hold `size` bytes. Returns how many streams the sound ones
// have. If `room` holds those, it then suits them to nvCOMP: zstd frames no longer promise a checksum, which it would
// not verify, and Deflate streams move to their chunks' aligned starts.
int64_t tw_walk_frames(
    const Chunk* chunks, int64_t count, uint8_t* buffer, int64_t codec, int64_t has_crc32c, int64_t size, Frame* frames,
    Stream* streams, int64_t room
) {
    Streams list = {streams, 0, room};
    for (int64_t place = 0; place < count; place++) {
        const uint8_t* bytes = buffer + chunks[place].offset;
        const int64_t length = chunks[place].length - (has_crc32c ? CHECKSUM_BYTES : 0), before = list.count;
        const Stream whole = {place, chunks[place].offset, length, 0, size, codec};
        Frame* frame = frames + place;
        *frame = (Frame){.checksum = -1};
        if (length <= 0 || (has_crc32c && tw_crc32c(bytes, length) != load32(bytes + length))) continue;
        if (codec == ZSTD) frame->is_sound = walk_zstd(bytes, whole, frame, &list);
        else if (codec == BLOSC) frame->is_sound = walk_blosc(bytes, whole, frame, &list);
        else if (codec != COPIED) frame->is_sound = walk_deflate(bytes, whole, frame, &list);
        else add(&list, whole), frame->is_sound = length == size;
        if (!frame->is_sound) *frame = (Frame){.checksum = -1}, list.count = before;
    }
    if (list.count > room) return list.count;
    for (Stream* stream = streams; stream < streams + list.count; stream++) {
        const int64_t start = chunks[stream->chunk].offset;
        if (codec == ZSTD) buffer[start + 4] &= ~ZSTD_HAS_CHECKSUM;
        if (stream->codec != DEFLATE) continue;
        memmove(buffer + start, buffer + stream->offset, stream->length);
        stream->offset = start;
    }
    return list.count;
}
