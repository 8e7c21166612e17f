// Moves a batch of stored chunks between local files and a GPU, on threads of its own. See relay.py.

#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>

#include "native.h"

enum { BLOCKING_EVENT_WITHOUT_TIMING = 3 };  // Whoever waits for such an event sleeps, rather than spins.

// The CUDA driver's functions, and where they work. It must match Link in relay.py.
typedef struct {
    int (*set_context)(void* context);
    int (*copy)(uint64_t target, uint64_t source, size_t size, void* stream);
    int (*create_event)(void** event, unsigned flags);
    int (*record_event)(void* event, void* stream);
    int (*wait_for_event)(void* event);
    int (*destroy_event)(void* event);
    void *context, *stream;
} Link;

// A pinned buffer for each thread, end to end. It must match Relay in relay.py.
typedef struct {
    const Link* link;
    uint8_t* buffers;
    int64_t buffer_bytes, threads;
} Relay;

// One thread's use of a link. It keeps its event, since each call of the driver holds up other threads' launches.
typedef struct {
    const Link* link;
    void* event;
    int has_event;
} Copier;

// Copies between pinned memory and the GPU, and waits for that. Returns the driver's status.
static int copy(Copier* copier, uint64_t target, uint64_t source, int64_t size) {
    const Link* link = copier->link;
    int status;
    if (!size) return 0;
    if (!copier->has_event) {
        if ((status = link->set_context(link->context))) return status;
        if ((status = link->create_event(&copier->event, BLOCKING_EVENT_WITHOUT_TIMING))) return status;
        copier->has_event = 1;
    }
    if ((status = link->copy(target, source, size, link->stream))) return status;
    if ((status = link->record_event(copier->event, link->stream))) return status;
    return link->wait_for_event(copier->event);
}

static void close_copier(Copier* copier) {
    if (copier->has_event) copier->link->destroy_event(copier->event);
}

// Does one `copy`.
int64_t tw_copy(const Link* link, uint64_t target, uint64_t source, int64_t size) {
    Copier copier = {link};
    const int status = copy(&copier, target, source, size);
    close_copier(&copier);
    return status;
}

// The chunks of a batch, which threads take in runs.
typedef struct {
    Chunk* chunks;
    int64_t count, step;
    _Atomic int64_t taken;
} Runs;

// A run's length: as many chunks of up to `longest` bytes as a buffer holds, but so few that every thread gets some.
static int64_t run_length(const Relay* relay, int64_t count, int64_t longest) {
    const int64_t held = relay->buffer_bytes / longest, share = (count + relay->threads - 1) / relay->threads;
    return held < share ? held : share;
}

// Takes the next run, and returns its length, or 0 if there is none.
static int64_t take_run(Runs* runs, int64_t* first) {
    *first = atomic_fetch_add(&runs->taken, runs->step);
    const int64_t left = runs->count - *first;
    return left <= 0 ? 0 : left < runs->step ? left : runs->step;
}

typedef struct {
    const Relay* relay;
    Runs* runs;
    Read read;
    const void* source;
    uint64_t address;  // On the GPU, where each chunk has `room` bytes.
    int64_t room, codec, has_crc32c, size;
    Frame* frames;
    Stream* streams;  // Each chunk has `stream_room` of these.
    int64_t* stream_counts;
    int64_t stream_room;
} Upload;

// Walks a chunk of a buffer that goes to `address`.
static void walk_chunk(const Upload* job, int64_t place, uint8_t* buffer, uint64_t address) {
    Stream* streams = job->streams + place * job->stream_room;
    const int64_t count = job->stream_counts[place] = tw_walk_frames(
        job->runs->chunks + place, 1, buffer, job->codec, job->has_crc32c, job->size, job->frames + place, streams,
        job->stream_room
    );
    if (count > job->stream_room) job->runs->chunks[place].served = 0;
    else
        for (Stream* stream = streams; stream < streams + count; stream++)
            stream->chunk = place, stream->offset += address;
}

static void upload_runs(const void* shared, int64_t thread, int64_t next_thread) {
    const Upload* job = shared;
    uint8_t* buffer = job->relay->buffers + thread * job->relay->buffer_bytes;
    Copier copier = {job->relay->link};
    for (int64_t first, count; (count = take_run(job->runs, &first));) {
        Chunk* chunks = job->runs->chunks + first;
        const uint64_t address = job->address + first * job->room;
        const int64_t used = job->read(job->source, chunks, count, buffer, count * job->room);
        for (int64_t i = 0; i < count; i++)
            if (chunks[i].length < 0) job->frames[first + i] = (Frame){.is_sound = 1, .checksum = -1};
            else if (chunks[i].served) walk_chunk(job, first + i, buffer, address);
        if (copy(&copier, address, (uintptr_t)buffer, used))
            for (int64_t i = 0; i < count; i++) chunks[i].served = 0;
    }
    close_copier(&copier);
}

// Reads chunks, walks them as `tw_walk_frames` does, and copies them to the GPU. `stream_counts` must be zero.
// An absent chunk counts as sound.
// If all are then served, their streams lie end to end, and have addresses on the GPU for offsets.
void tw_upload_chunks(
    const Relay* relay, Read read, const void* source, Chunk* chunks, int64_t count, uint64_t address, int64_t room,
    int64_t codec, int64_t has_crc32c, int64_t size, Frame* frames, Stream* streams, int64_t* stream_counts,
    int64_t stream_room
) {
    Runs runs = {chunks, count, run_length(relay, count, room), 0};
    if (!runs.step) return;
    const Upload job = {
        relay, &runs, read, source, address, room, codec, has_crc32c, size, frames, streams, stream_counts, stream_room,
    };
    tw_in_parallel(upload_runs, &job, relay->threads, 1, relay->threads);
    for (int64_t place = 0, total = 0; place < count && chunks[place].served; total += stream_counts[place++])
        memmove(streams + total, streams + place * stream_room, stream_counts[place] * sizeof(Stream));
}

typedef struct {
    const Relay* relay;
    Runs* runs;
    const Keys* keys;
    uint64_t address;             // On the GPU. The chunks' offsets count from here.
    const char* const* stagings;  // A folder for each thread.
    const char* token;
} Download;

// How many of these chunks, from the first on, have their bytes within one buffer's length. Gives where those lie.
static int64_t fitting(const Chunk* chunks, int64_t count, int64_t buffer_bytes, int64_t* start, int64_t* stop) {
    *start = *stop = 0;
    for (int64_t i = 0, has_bytes = 0; i < count; i++) {
        if (chunks[i].length < 0) continue;
        if (!has_bytes++) *start = chunks[i].offset;
        if (chunks[i].offset + chunks[i].length - *start > buffer_bytes) return i;
        *stop = chunks[i].offset + chunks[i].length;
    }
    return count;
}

static void download_runs(const void* shared, int64_t thread, int64_t next_thread) {
    const Download* job = shared;
    uint8_t* buffer = job->relay->buffers + thread * job->relay->buffer_bytes;
    Copier copier = {job->relay->link};
    for (int64_t first, left; (left = take_run(job->runs, &first));)
        for (int64_t count, start, stop; left; first += count, left -= count) {
            Chunk* chunks = job->runs->chunks + first;
            count = fitting(chunks, left, job->relay->buffer_bytes, &start, &stop);
            if (copy(&copier, (uintptr_t)buffer, job->address + start, stop - start)) continue;
            char token[NAME_MAX];
            snprintf(token, sizeof token, "%s-%llx", job->token, (long long)first);
            for (int64_t i = 0; i < count; i++) chunks[i].offset -= start;
            tw_commit_files(job->keys, chunks, count, buffer, job->stagings[thread], token);
        }
    close_copier(&copier);
}

// Does as `tw_commit_files` with bytes that are on the GPU. The chunks' offsets must rise, and are used up.
void tw_download_files(
    const Relay* relay, const Keys* keys, Chunk* chunks, int64_t count, uint64_t address, const char* const* stagings,
    const char* token
) {
    int64_t longest = 1;
    for (int64_t i = 0; i < count; i++) longest = chunks[i].length > longest ? chunks[i].length : longest;
    Runs runs = {chunks, count, run_length(relay, count, longest), 0};
    const Download job = {relay, &runs, keys, address, stagings, token};
    if (runs.step) tw_in_parallel(download_runs, &job, relay->threads, 1, relay->threads);
}
