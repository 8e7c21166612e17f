// Lists, reads and commits the files of many chunks in one call. See files.py.

#define _FILE_OFFSET_BITS 64
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "native.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

enum { ALIGNMENT = 16 };   // Of each chunk in a buffer that is read into.
enum { MAX_DIGITS = 19 };  // Of an index.
enum { LONG_RUN = 16 };    // To look at so many files of one folder, it pays to open that.
enum { PIECE_BYTES = 1 << 19 };  // So much is copied and hashed at a time, while it is in a core's cache.
enum { SYNCS_PER_RUN = 32, SYNC_THREADS = 8 };

typedef char Path[PATH_MAX];

// Writes the path of a chunk. Returns 0 if it is too long.
static int chunk_path(const Keys* keys, int64_t number, Path path) {
    Path indices;  // Filled from its end. `snprintf` would take half as long as a system call.
    char* start = indices + PATH_MAX;
    *--start = 0;
    for (int64_t axis = keys->rank - 1; axis >= 0; number /= keys->grid[axis--]) {
        if (start - indices <= MAX_DIGITS) return 0;
        int64_t index = number % keys->grid[axis];
        do *--start = '0' + index % 10;
        while (index /= 10);
        if (axis) *--start = keys->separator;
    }
    const size_t prefix_length = strlen(keys->prefix), length = indices + PATH_MAX - start;
    if (prefix_length + length > PATH_MAX) return 0;
    memcpy(path, keys->prefix, prefix_length);
    memcpy(path + prefix_length, start, length);
    return 1;
}

static uint64_t nanoseconds(struct timespec time) { return (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec; }

static void set_version(Chunk* chunk, const struct stat* status) {
    chunk->size = status->st_size;
    chunk->stamp = nanoseconds(status->st_mtim);
    chunk->ctime = nanoseconds(status->st_ctim);
}

static void set_absent(Chunk* chunk) {
    *chunk = (Chunk){.number = chunk->number, .length = -1, .size = -1, .served = 1};
}

// Notes the version of an open file. Returns 0 on an error, or if it is no regular file.
static int read_version(int file, Chunk* chunk) {
    struct stat status;
    if (fstat(file, &status) || !S_ISREG(status.st_mode)) return 0;
    set_version(chunk, &status);
    return 1;
}

// How many chunks, from the first on, lie in one folder.
static int64_t in_one_folder(const Keys* keys, const Chunk* chunks, int64_t count) {
    if (keys->separator != '/') return count;
    const int64_t per_folder = keys->grid[keys->rank - 1];
    int64_t run = 1;
    while (run < count && chunks[run].number / per_folder == chunks->number / per_folder) run++;
    return run;
}

// Opens the folder of a chunk's file. Returns -1 on an error.
static int open_folder(const Keys* keys, int64_t number) {
    Path path;
    if (!chunk_path(keys, number, path)) return -1;
    *strrchr(path, '/') = 0;
    return open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

// The arguments of a call that looks at files or folders, for its threads.
typedef struct {
    const Keys* keys;
    Chunk* chunks;
    int64_t axis;  // This and the next are for listing alone.
    int64_t* found;
} Survey;

// Most of the cost of looking at a file is in following its path, which an open folder spares.
static void stat_some(const void* job, int64_t start, int64_t stop) {
    const Keys* keys = ((const Survey*)job)->keys;
    Chunk* chunks = ((const Survey*)job)->chunks;
    Path path;
    struct stat status;
    for (Chunk* chunk = chunks + start; chunk < chunks + stop;) {
        const Chunk* end = chunk + in_one_folder(keys, chunk, chunks + stop - chunk);
        const int folder = end - chunk >= LONG_RUN ? open_folder(keys, chunk->number) : -1;
        for (; chunk < end; chunk++) {
            chunk->served = chunk_path(keys, chunk->number, path) &&
                            !(folder < 0 ? stat(path, &status) : fstatat(folder, strrchr(path, '/') + 1, &status, 0));
            if (chunk->served) set_version(chunk, &status);
        }
        if (folder >= 0) close(folder);
    }
}

// Notes the version of each chunk's file. A thread takes `step` of them at a time.
void tw_stat_files(const Keys* keys, Chunk* chunks, int64_t count, int64_t step, int64_t threads) {
    tw_in_parallel(stat_some, &(Survey){.keys = keys, .chunks = chunks}, count, step, threads);
}

// The index that a file's name is, or -1 if it is no number as Zarr writes them, or not below `limit`.
static int64_t index_of(const char* name, int64_t limit) {
    int64_t index = 0;
    for (const char* digit = name; *digit; digit++) {
        if (*digit < '0' || *digit > '9' || (digit > name && !index)) return -1;
        if ((index = 10 * index + (*digit - '0')) >= limit) return -1;
    }
    return index;
}

// Lists each folder into its own part of `found`, and notes how many entries it has as its length.
static void list_some(const void* job, int64_t start, int64_t stop) {
    const Survey* survey = job;
    const Keys* keys = survey->keys;
    const int64_t axis = survey->axis, room = keys->grid[axis];
    int64_t stride = 1;
    for (int64_t later = axis + 1; later < keys->rank; later++) stride *= keys->grid[later];
    Path path;
    for (int64_t place = start; place < stop; place++) {
        Chunk* first = survey->chunks + place;
        first->served = first->length = 0;
        if (!chunk_path(keys, first->number, path)) continue;
        for (int64_t level = axis; level < keys->rank; level++) *strrchr(path, '/') = 0;
        DIR* folder = opendir(path);
        if (!folder) continue;
        struct dirent* entry;
        while (errno = 0, entry = readdir(folder)) {
            const int64_t index = index_of(entry->d_name, room);
            if (index < 0) continue;
            if (first->length == room) break;  // A file that is replaced meanwhile can show twice.
            survey->found[place * room + first->length++] = first->number + index * stride;
        }
        first->served = !entry && !errno;
        closedir(folder);
    }
}

// Lists folders whose entries are the indices along one axis. A folder is given by the first chunk that could lie below
// it, and so is each entry in `found`, which has room for the axis's length for each folder. Returns their count.
int64_t tw_list_folders(
    const Keys* keys, int64_t axis, Chunk* folders, int64_t count, int64_t* found, int64_t step, int64_t threads
) {
    tw_in_parallel(list_some, &(Survey){keys, folders, axis, found}, count, step, threads);
    int64_t total = 0;
    for (int64_t place = 0; place < count; place++) {
        if (!folders[place].served) continue;
        memmove(found + total, found + place * keys->grid[axis], folders[place].length * sizeof *found);
        total += folders[place].length;
    }
    return total;
}

// Reads `size` bytes from an offset of a file. Returns 0 on an error, or if the file ends before them.
static int read_fully(int file, int64_t from, uint8_t* buffer, int64_t size) {
    for (int64_t done = 0, got; done < size; done += got)
        if ((got = pread(file, buffer + done, size - done, from + done)) <= 0) return 0;
    return 1;
}

// The length of the next piece of a chunk, after `done` bytes.
static int64_t next_piece(const Chunk* chunk, int64_t done) {
    return chunk->length - done < PIECE_BYTES ? chunk->length - done : PIECE_BYTES;
}

// Reads a chunk's bytes from an offset of a file, to after the buffer's `used` bytes. Returns how many are then.
static int64_t read_chunk(int file, int64_t from, Chunk* chunk, uint8_t* buffer, int64_t used, int64_t room) {
    if (chunk->length > room - used) return used;
    Xxh3 hash = tw_xxh3_begin(buffer + used);
    for (int64_t done = 0, piece; (piece = next_piece(chunk, done)); done += piece) {
        if (!read_fully(file, from + done, buffer + used + done, piece)) return used;
        tw_xxh3_advance(&hash, done + piece);
    }
    chunk->offset = used;
    chunk->checksum = tw_xxh3_end(&hash, chunk->length);
    chunk->served = 1;
    return used + (chunk->length + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

// The `Read` of chunks that are files of their own. A version is taken before its read.
int64_t tw_read_files(const void* keys, Chunk* chunks, int64_t count, uint8_t* buffer, int64_t room) {
    int64_t used = 0;
    Path path;
    for (Chunk* chunk = chunks; chunk < chunks + count; chunk++) {
        if (!chunk_path(keys, chunk->number, path)) continue;
        const int file = open(path, O_RDONLY | O_CLOEXEC);
        if (file < 0) {
            if (errno == ENOENT) set_absent(chunk);
            continue;
        }
        if (read_version(file, chunk)) {
            chunk->length = chunk->size;
            used = read_chunk(file, 0, chunk, buffer, used, room);
        }
        close(file);
    }
    return used;
}

// The open shard of each chunk of a batch. It must match OpenShards in files.py.
typedef struct {
    const Chunk* batch;
    const int64_t* files;
} OpenShards;

// The `Read` of chunks of that batch. Their offsets are those in their shards at first.
int64_t tw_read_ranges(const void* source, Chunk* chunks, int64_t count, uint8_t* buffer, int64_t room) {
    const OpenShards* shards = source;
    int64_t used = 0;
    for (Chunk* chunk = chunks; chunk < chunks + count; chunk++)
        if (chunk->length < 0) chunk->served = 1;
        else used = read_chunk(shards->files[chunk - shards->batch], chunk->offset, chunk, buffer, used, room);
    return used;
}

// Reads runs of `size` bytes from these offsets of a file, end to end. Returns how many before the first error.
int64_t tw_read_runs(int64_t file, const int64_t* offsets, int64_t count, int64_t size, uint8_t* buffer) {
    for (int64_t run = 0; run < count; run++)
        if (!read_fully(file, offsets[run], buffer + run * size, size)) return run;
    return count;
}

// An array that lies uncompressed in one file, in C order. It must match ContiguousArray in files.py.
typedef struct {
    const char* path;
    const int64_t *shape, *chunk_shape, *strides;  // The last of the strides is the size of an element.
    int64_t rank, offset;
    int64_t size;  // The version that its chunks have. The size is that of one chunk.
    uint64_t stamp;
} ContiguousArray;

// Reads a chunk's box from the open file, and pads that with zeros at the array's edge. Returns 0 on an error.
static int read_box(int file, const ContiguousArray* array, int64_t number, uint8_t* buffer) {
    const int64_t rank = array->rank;
    int64_t extent[rank], pitch[rank], from = array->offset, runs = 1;
    int64_t run_axis = -1;  // A run spans the last axis that a chunk does not, and all the axes after that.
    for (int64_t axis = rank - 1, bytes = array->strides[rank - 1]; axis >= 0; bytes *= array->chunk_shape[axis--]) {
        const int64_t length = array->shape[axis], chunk = array->chunk_shape[axis];
        const int64_t grid = (length + chunk - 1) / chunk, start = number % grid * chunk;
        number /= grid;
        from += start * array->strides[axis];
        pitch[axis] = bytes;
        extent[axis] = length - start < chunk ? length - start : chunk;
        if (run_axis >= 0) runs *= extent[axis];
        else if (chunk != length || !axis) run_axis = axis;
    }
    const int64_t run_bytes = extent[run_axis] * pitch[run_axis];
    if (runs * run_bytes < array->size) memset(buffer, 0, array->size);
    for (int64_t run = 0; run < runs; run++) {
        int64_t in_file = from, in_chunk = 0;
        for (int64_t axis = run_axis - 1, rest = run; axis >= 0; rest /= extent[axis--])
            in_file += rest % extent[axis] * array->strides[axis], in_chunk += rest % extent[axis] * pitch[axis];
        if (!read_fully(file, in_file, buffer + in_chunk, run_bytes)) return 0;
    }
    return 1;
}

// The `Read` of a ContiguousArray's chunks, as an uncompressed Zarr array would store them.
int64_t tw_read_boxes(const void* source, Chunk* chunks, int64_t count, uint8_t* buffer, int64_t room) {
    const ContiguousArray* array = source;
    const int file = open(array->path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    int64_t used = 0;
    for (Chunk* chunk = chunks; chunk < chunks + count && array->size <= room - used; chunk++) {
        if (!read_box(file, array, chunk->number, buffer + used)) continue;
        const uint64_t checksum = tw_xxh3(buffer + used, array->size);
        *chunk = (Chunk){chunk->number, used, array->size, array->size, array->stamp, 0, checksum, 1};
        used += (array->size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    close(file);
    return used;
}

// Writes and syncs a new file, and notes its checksum and version. Returns 0 on an error.
static int write_durably(const char* path, const uint8_t* data, Chunk* chunk) {
    const int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0) return 0;
    int64_t done = 0;
    Xxh3 hash = tw_xxh3_begin(data);
    for (int64_t put; done < chunk->length && (put = write(file, data + done, next_piece(chunk, done))) > 0;)
        tw_xxh3_advance(&hash, done += put);
    chunk->checksum = tw_xxh3_end(&hash, chunk->length);
    const int durable = done == chunk->length && !fsync(file) && read_version(file, chunk);
    return !close(file) && durable;
}

// Moves a staged file to a path, as `place` in stores/disk.py does. Returns 0 on an error.
static int move(const char* staged, const char* path) {
    if (link(staged, path)) return errno != ENOENT && !rename(staged, path);
    unlink(staged);
    return 1;
}

// Makes the folders above a path, but never the store's own, so that a deleted output does not come back.
// The innermost is tried first: a call for one that exists would still hold up all other writers of its parent.
static void make_folders_above(const Keys* keys, Path path) {
    char* slash = strrchr(path, '/');
    if (slash <= path + keys->root_length) return;
    *slash = 0;
    if (mkdir(path, 0777) && errno == ENOENT) {
        make_folders_above(keys, path);
        mkdir(path, 0777);
    }
    *slash = '/';
}

// Moves a staged file into place, and makes the folders above that if need be. Returns 0 on an error.
static int place(const char* staged, const Keys* keys, Path path) {
    if (move(staged, path)) return 1;
    if (errno != ENOENT || access(staged, F_OK)) return 0;  // A writer whose staging folder is gone is fenced.
    make_folders_above(keys, path);
    return move(staged, path);
}

// Removes a chunk's file by way of the staging folder. Returns 0 on an error.
static int displace(const char* staged, const char* staging, const char* path) {
    struct stat status;  // A rename waits for its turn even if there is nothing to move.
    if (lstat(path, &status) || rename(path, staged)) return errno == ENOENT && !access(staging, F_OK);
    return !unlink(staged);
}

// Puts each chunk's bytes of `data` in its file, or removes the file of one that has none.
// The staged files lie in the folder `staging`, under names that begin with `token`.
void tw_commit_files(
    const Keys* keys, Chunk* chunks, int64_t count, const uint8_t* data, const char* staging, const char* token
) {
    Path path, staged;
    for (Chunk* chunk = chunks; chunk < chunks + count; chunk++) {
        const int length = snprintf(staged, PATH_MAX, "%s/%s-%llx", staging, token, (long long)(chunk - chunks));
        if (length >= PATH_MAX || !chunk_path(keys, chunk->number, path)) continue;
        if (chunk->length < 0) {
            if (displace(staged, staging, path)) set_absent(chunk);
            continue;
        }
        chunk->served = write_durably(staged, data + chunk->offset, chunk) && place(staged, keys, path);
        if (!chunk->served) unlink(staged);
    }
}

// Makes a folder's entries durable. Returns 0 on an error. One that is absent needs nothing, and nothing can be done
// for one whose file system cannot sync folders.
static int sync_folder(const char* path) {
    const int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return errno == ENOENT;
    const int synced = !fsync(folder) || errno == EINVAL || errno == ENOTSUP || errno == EOPNOTSUPP;
    close(folder);
    return synced;
}

// The arguments of `tw_sync_folders`, for its threads.
typedef struct {
    const char* const* paths;
    uint8_t* synced;
} Folders;

static void sync_some(const void* job, int64_t start, int64_t stop) {
    const Folders* folders = job;
    for (int64_t place = start; place < stop; place++) folders->synced[place] = sync_folder(folders->paths[place]);
}

// Makes the entries of folders durable, and marks those that now are.
void tw_sync_folders(const char* const* paths, int64_t count, uint8_t* synced) {
    tw_in_parallel(sync_some, &(Folders){paths, synced}, count, SYNCS_PER_RUN, SYNC_THREADS);
}
