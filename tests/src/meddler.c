/* Preloaded, it runs the command RUN_FIRST just before the first open of a path that contains AT_FILE. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* The command must not be meddled with in turn. */
__attribute__((constructor)) static void start(void) { unsetenv("LD_PRELOAD"); }

int open64(const char *path, int flags, ...) {
    static atomic_int opens;
    if (strstr(path, getenv("AT_FILE")) && opens++ == 0 && system(getenv("RUN_FIRST")) != 0)
        abort();
    return ((typeof(open64) *)dlsym(RTLD_NEXT, "open64"))(path, flags, 0666);
}
