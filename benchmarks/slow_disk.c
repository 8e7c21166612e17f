// An LD_PRELOAD library that makes one folder answer as a network file system does. See slow_disk.py.
//
// Each call on a path within SLOW_DISK_ROOT, or on a file opened there, first waits SLOW_DISK_MICROSECONDS.
// A change to a folder holds that folder's lock meanwhile, and a rename between two folders also holds the file
// system's one lock, as in Linux. All processes share those locks, as bytes of the file SLOW_DISK_LOCKS.

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { MAX_FILES = 1 << 16, ENTRIES_PER_REQUEST = 100, RENAME_LOCK = 0 };

static const char *root, *locks;
static long microseconds;
static char is_slow[MAX_FILES];       // By descriptor.
static long entries_read[MAX_FILES];  // By the descriptor of a folder.

__attribute__((constructor)) static void configure(void) {
    root = getenv("SLOW_DISK_ROOT");
    locks = getenv("SLOW_DISK_LOCKS");
    microseconds = atol(getenv("SLOW_DISK_MICROSECONDS"));
}

// The C library's own function of this name.
#define REAL(name) ({ static typeof(name)* found; found ?: (found = dlsym(RTLD_NEXT, #name)); })

static int slow_file(int file) { return file >= 0 && file < MAX_FILES && is_slow[file]; }
static int slow_path(const char* path) { return root && !strncmp(path, root, strlen(root)); }
static int slow_at(int folder, const char* path) { return *path == '/' ? slow_path(path) : slow_file(folder); }

// Waits for one round trip if `slow`, and returns that.
static int wait_if(int slow) {
    const int error = errno;
    struct timespec left = {microseconds / 1000000, microseconds % 1000000 * 1000};
    while (slow && nanosleep(&left, &left)) continue;
    errno = error;
    return slow;
}

// The byte of the lock file that stands for the folder above a path.
static long folder_lock(const char* path) {
    unsigned hash = 0;
    for (const char* end = strrchr(path, '/'); path < end; path++) hash = 1000003 * hash + *path;
    return 1L + hash;
}

static void take(int file, long lock) {
    struct flock range = {.l_type = F_WRLCK, .l_start = lock, .l_len = 1};
    while (fcntl(file, F_OFD_SETLKW, &range) && errno == EINTR) continue;
}

// Waits for one round trip that changes the folder above `path`, and for a rename that above `old` too.
static int wait_to_change(const char* path, const char* old) {
    if (!slow_path(path)) return 0;
    const int file = syscall(SYS_openat, AT_FDCWD, locks, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (old && folder_lock(old) != folder_lock(path)) {
        take(file, RENAME_LOCK);
        take(file, folder_lock(old));
    }
    take(file, folder_lock(path));
    wait_if(1);
    syscall(SYS_close, file);
    return 1;
}

static int opened(int file, int slow) {
    if (file >= 0 && file < MAX_FILES) is_slow[file] = slow, entries_read[file] = 0;
    return file;
}

#define MODE(flags) ({ va_list rest; va_start(rest, flags); int mode = va_arg(rest, int); va_end(rest); mode; })

int open64(const char* path, int flags, ...) {
    const int slow = flags & O_CREAT ? wait_to_change(path, NULL) : wait_if(slow_path(path));
    return opened(REAL(open64)(path, flags, MODE(flags)), slow);
}

int openat64(int folder, const char* path, int flags, ...) {
    const int slow = wait_if(slow_at(folder, path));
    return opened(REAL(openat64)(folder, path, flags, MODE(flags)), slow);
}

int close(int file) {
    wait_if(slow_file(file));
    return REAL(close)(opened(file, 0));
}

DIR* opendir(const char* path) {
    const int slow = wait_if(slow_path(path));
    DIR* folder = REAL(opendir)(path);
    if (folder) opened(dirfd(folder), slow);
    return folder;
}

struct dirent64* readdir64(DIR* folder) {
    struct dirent64* entry = REAL(readdir64)(folder);
    const int file = dirfd(folder);
    wait_if(slow_file(file) && (!entry || entries_read[file]++ % ENTRIES_PER_REQUEST == 0));
    return entry;
}

int closedir(DIR* folder) {
    wait_if(slow_file(dirfd(folder)));
    opened(dirfd(folder), 0);
    return REAL(closedir)(folder);
}

#define DELAYED(type, name, wait, parameters, arguments) \
    type name parameters {                               \
        wait;                                            \
        return REAL(name) arguments;                     \
    }
#define ON_PATH(type, name, ...) DELAYED(type, name, wait_if(slow_path(path)), __VA_ARGS__)
#define ON_FILE(type, name, ...) DELAYED(type, name, wait_if(slow_file(file)), __VA_ARGS__)
#define WITHIN(type, name, ...) DELAYED(type, name, wait_if(slow_at(folder, path)), __VA_ARGS__)
#define CHANGE(type, name, ...) DELAYED(type, name, wait_to_change(path, NULL), __VA_ARGS__)

ON_PATH(int, access, (const char* path, int mode), (path, mode))
ON_PATH(int, stat64, (const char* path, struct stat64* status), (path, status))
ON_PATH(int, lstat64, (const char* path, struct stat64* status), (path, status))
ON_PATH(ssize_t, readlink, (const char* path, char* target, size_t room), (path, target, room))
ON_FILE(int, fstat64, (int file, struct stat64* status), (file, status))
ON_FILE(int, fsync, (int file), (file))
ON_FILE(ssize_t, read, (int file, void* data, size_t size), (file, data, size))
ON_FILE(ssize_t, write, (int file, const void* data, size_t size), (file, data, size))
ON_FILE(ssize_t, pread64, (int file, void* data, size_t size, off64_t at), (file, data, size, at))
ON_FILE(ssize_t, preadv64v2, (int file, const struct iovec* to, int n, off64_t at, int how), (file, to, n, at, how))
WITHIN(int, fstatat64, (int folder, const char* path, struct stat64* status, int how), (folder, path, status, how))
WITHIN(int, unlinkat, (int folder, const char* path, int how), (folder, path, how))
CHANGE(int, mkdir, (const char* path, mode_t mode), (path, mode))
CHANGE(int, rmdir, (const char* path), (path))
CHANGE(int, unlink, (const char* path), (path))
CHANGE(int, link, (const char* old, const char* path), (old, path))
CHANGE(int, linkat, (int from, const char* old, int to, const char* path, int how), (from, old, to, path, how))
DELAYED(int, rename, wait_to_change(path, old), (const char* old, const char* path), (old, path))
