/* Preloaded, it makes any file system as poor as a network's can be, and reports each refusal.
   REFUSE_DIRECT says where direct I/O fails: at the "open", or at each "transfer". */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((typeof(name) *)dlsym(RTLD_NEXT, #name))

static int refuse(const char *what, int error) {
    dprintf(2, "refused %s\n", what);
    errno = error;
    return -1;
}

static int is_direct(int file) { return fcntl(file, F_GETFL) & O_DIRECT; }

int open64(const char *path, int flags, ...) {
    static atomic_int manifests;
    if (flags & O_DIRECT && !strcmp(getenv("REFUSE_DIRECT"), "open"))
        return refuse("direct open", EINVAL);
    if (strstr(path, "manifest.pb") && manifests++ % 8 == 0)
        return refuse("stale handle", ESTALE);
    return REAL(open64)(path, flags, 0666);
}

ssize_t pwrite64(int file, const void *bytes, size_t len, off64_t at) {
    return is_direct(file) ? refuse("direct transfer", EINVAL) : REAL(pwrite64)(file, bytes, len, at);
}

ssize_t pread64(int file, void *bytes, size_t len, off64_t at) {
    return is_direct(file) ? refuse("direct transfer", EOPNOTSUPP) : REAL(pread64)(file, bytes, len, at);
}

int fsync(int file) {
    struct stat about;
    return !fstat(file, &about) && S_ISDIR(about.st_mode) ? refuse("folder sync", EINVAL) : REAL(fsync)(file);
}

int link(const char *from, const char *to) { return refuse("link", EPERM); }

int linkat(int a, const char *from, int b, const char *to, int flags) { return refuse("link", EPERM); }
