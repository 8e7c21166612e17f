// The system calls for a group of files, made in one call from Python. See bulk.py.
// Paths lie end to end, each with its NUL.

#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

// What became of a file. A STAGED one was written and synced, but could not be renamed into place.
enum { FAILED, DONE, ABSENT, STAGED };

// The result for one file. Its stamp is its modification time in nanoseconds.
typedef struct {
    uint64_t state, size, stamp;
} Outcome;

static const char* next_path(const char* path) { return path + strlen(path) + 1; }

// Fills in the size and stamp of an open file. Returns 0 on an error, or if it is no regular file.
static int read_version(int file, Outcome* outcome) {
    struct stat status;
    if (fstat(file, &status) || !S_ISREG(status.st_mode)) return 0;
    outcome->size = status.st_size;
    outcome->stamp = (uint64_t)status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec;
    return 1;
}

// Reads files into a buffer of `room` bytes, each at the next multiple of 16. One that does not fit is FAILED.
// A file's version is taken before it is read, as in Python.
void read_files(size_t count, const char* path, char* buffer, size_t room, Outcome* outcome) {
    for (size_t used = 0; count--; path = next_path(path), outcome++) {
        const int file = open(path, O_RDONLY | O_CLOEXEC);
        outcome->state = file < 0 && errno == ENOENT ? ABSENT : FAILED;
        if (file < 0) continue;
        if (read_version(file, outcome) && used + outcome->size <= room) {
            size_t done = 0;
            for (ssize_t got; done < outcome->size && (got = read(file, buffer + used + done, outcome->size - done)) > 0;)
                done += got;
            if (done == outcome->size) {
                outcome->state = DONE;
                used += (done + 15) / 16 * 16;
            }
        }
        close(file);
    }
}

// Writes, syncs and renames files, whose contents lie end to end in `data`.
// Each file has two paths: where it is staged, and where it belongs.
void commit_files(size_t count, const char* path, const char* data, const uint64_t* length, Outcome* outcome) {
    for (; count--; path = next_path(next_path(path)), data += *length++, outcome++) {
        const int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        outcome->state = FAILED;
        if (file < 0) continue;
        size_t done = 0;
        for (ssize_t put; done < *length && (put = write(file, data + done, *length - done)) > 0;) done += put;
        const int durable = done == *length && !fsync(file) && read_version(file, outcome);
        if (close(file) || !durable) unlink(path);
        else outcome->state = rename(path, next_path(path)) ? STAGED : DONE;
    }
}
