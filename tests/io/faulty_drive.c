/* Linked into a copy of _aio.c with --wrap, in the place of a drive that fails, stalls or stops short. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/aio_abi.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The same as Faults in conftest.py. */
struct {
    atomic_long calls, failing_call, most_bytes, held, waiting, setup_error, submit_error, collect_error;
} faults;

long __real_syscall(long, ...);
ssize_t __real_pread64(int, void *, size_t, off64_t);
ssize_t __real_pwrite64(int, const void *, size_t, off64_t);

static size_t admit(size_t length) {
    faults.waiting++;
    while (faults.held) usleep(200);
    faults.waiting--;
    return faults.most_bytes && length > (size_t)faults.most_bytes ? (size_t)faults.most_bytes : length;
}

static int fails(void) { return ++faults.calls == faults.failing_call; }

static long refuse(long error) {
    errno = (int)error;
    return -1;
}

ssize_t __wrap_pread64(int fd, void *buffer, size_t length, off64_t offset) {
    length = admit(length);
    return fails() ? refuse(EIO) : __real_pread64(fd, buffer, length, offset);
}

ssize_t __wrap_pwrite64(int fd, const void *buffer, size_t length, off64_t offset) {
    length = admit(length);
    return fails() ? refuse(EIO) : __real_pwrite64(fd, buffer, length, offset);
}

long __wrap_syscall(long number, ...) {
    long a[5] = {0}, error;
    int count = number == SYS_io_getevents ? 5 : number == SYS_io_submit ? 3 : number == SYS_io_setup ? 2 : 1;
    va_list list;
    va_start(list, number);
    for (int i = 0; i < count; i++) a[i] = va_arg(list, long);
    va_end(list);

    if (number == SYS_io_setup && faults.setup_error) return refuse(faults.setup_error);
    if (number == SYS_io_submit && (error = atomic_exchange(&faults.submit_error, 0))) return refuse(error);
    if (number == SYS_io_getevents && (error = atomic_exchange(&faults.collect_error, 0))) return refuse(error);
    if (number == SYS_io_submit) {
        struct iocb *block = *(struct iocb **)a[2];
        block->aio_nbytes = admit(block->aio_nbytes);
    }
    long result = __real_syscall(number, a[0], a[1], a[2], a[3], a[4]);
    for (long i = 0; number == SYS_io_getevents && i < result; i++) {
        if (fails()) ((struct io_event *)a[3])[i].res = -EIO;
    }
    return result;
}
