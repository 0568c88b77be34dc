/* Preloaded into a test process, so that it sees an empty /proc/modules. libcufile spins where that file is missing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const char *redirect(const char *path) { return path && !strcmp(path, "/proc/modules") ? "/dev/null" : path; }

/* For libcufile. */
FILE *fopen64(const char *path, const char *mode) {
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen64");
    return real(redirect(path), mode);
}

/* For Python. */
int open64(const char *path, int flags, ...) {
    int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, "open64");
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return real(redirect(path), flags, mode);
}
