// The native library itself, with each system call that changes a file reported to power_cuts.py.
// Those that look at a file or list a folder can be reported too.

#define _FILE_OFFSET_BITS 64
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static void (*before)(void);
static void (*after)(const char* call, long result, int descriptor, const void* first, const void* second);

void observe(void* first, void* second) { before = first, after = second; }

#define REPORTED(name, call, descriptor, first, second) \
    before();                                           \
    const long result = call;                           \
    const int error = errno;                            \
    after(name, result, descriptor, first, second);     \
    errno = error;                                      \
    return result

static __thread char opened_folder[PATH_MAX];  // What this thread last opened, if that was a folder.

static int reported_open(const char* path, int flags, int mode, ...) {
    snprintf(opened_folder, PATH_MAX, "%s", flags & O_DIRECTORY ? path : "");
    if (!(flags & O_CREAT)) return open(path, flags, mode);
    REPORTED("create", open(path, flags, mode), -1, path, NULL);
}
static ssize_t reported_write(int file, const void* data, size_t size) {
    REPORTED("write", write(file, data, size), file, data, NULL);
}
static int reported_fsync(int file) {
    REPORTED(*opened_folder ? "sync_folder" : "sync", fsync(file), file, opened_folder, NULL);
}

static int reported_mkdir(const char* path, int mode) { REPORTED("make_folder", mkdir(path, mode), -1, path, NULL); }

static int reported_rename(const char* old, const char* new) { REPORTED("rename", rename(old, new), -1, old, new); }
static int reported_link(const char* old, const char* new) { REPORTED("link", link(old, new), -1, old, new); }
static int reported_unlink(const char* path) { REPORTED("delete", unlink(path), -1, path, NULL); }

static void (*looking)(const char* call, const char* path);

void observe_looks(void* callback) { looking = callback; }

static void look(const char* call, const char* path) {
    if (looking) looking(call, path);
}

#define stat(path, status) (look("stat", path), stat(path, status))
#define fstatat(...) (look("stat", opened_folder), fstatat(__VA_ARGS__))
#define opendir(path) (look("list", path), opendir(path))
#define open(...) reported_open(__VA_ARGS__, 0)
#define write reported_write
#define fsync reported_fsync
#define mkdir reported_mkdir
#define rename reported_rename
#define link reported_link
#define unlink reported_unlink
#include "../../storage/native/files.c"
