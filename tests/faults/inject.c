/*
 * Fault injection by symbol interposition. The test program exports these wrappers of C library functions, so the
 * dynamic linker binds every library's calls to them. Only calls from libmcax and its plugins are counted and failed.
 */
#include "inject.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <link.h>
#include <pthread.h>
#include <sanitizer/lsan_interface.h>
#include <search.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <unistd.h>
#include <unwind.h>

static int64_t countdown;
static const char *failed_function;

void inject_at(int64_t nth)
{
    if (nth > 0)
        __atomic_store_n(&failed_function, NULL, __ATOMIC_SEQ_CST);
    __atomic_store_n(&countdown, nth, __ATOMIC_SEQ_CST);
}

const char *injected(void)
{
    return __atomic_load_n(&failed_function, __ATOMIC_SEQ_CST);
}

/* libmcax and its plugins are the files with "mcax" in their names. */
NO_SANITIZE bool should_fail(const char *name, void *caller)
{
    struct dl_find_object object;
    if (__atomic_load_n(&countdown, __ATOMIC_SEQ_CST) <= 0 || _dl_find_object(caller, &object) != 0)
        return false;
    const char *file = strrchr(object.dlfo_link_map->l_name, '/');
    if (!file || !strstr(file, "mcax") || __atomic_sub_fetch(&countdown, 1, __ATOMIC_SEQ_CST) != 0)
        return false;
    __atomic_store_n(&failed_function, name, __ATOMIC_SEQ_CST);
    errno = ENOMEM;
    return true;
}

/* `address` starts as a return address on the stack, and ends as the next one up. backtrace(3) would call dlopen. */
struct frame_search {
    uintptr_t address;
    bool is_next;
};

static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *frame, void *opaque)
{
    struct frame_search *search = opaque;
    if (search->is_next) {
        search->address = _Unwind_GetIP(frame);
        return _URC_END_OF_STACK;
    }
    search->is_next = _Unwind_GetIP(frame) == search->address;
    return _URC_NO_REASON;
}

/*
 * The ucx plugin passes on UCX's own calls that make descriptors (descriptors.c). Failing those would test UCX, which
 * aborts. They are the ones whose caller was in turn called from one of UCX's libraries.
 */
static bool is_made_for_ucx(const void *caller)
{
    struct frame_search search = {(uintptr_t)caller, false};
    struct dl_find_object object;
    _Unwind_Backtrace(visit_frame, &search);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the unwinder gives numbers */
    return _dl_find_object((void *)search.address, &object) == 0 && strstr(object.dlfo_link_map->l_name, "/libuc");
}

/* Defines `name`, which returns `failure` when its turn comes and otherwise calls the C library's function. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and parameter lists */
#define WRAP_IF(applies, type, name, failure, parameters, ...)                                               \
    NO_SANITIZE type name parameters                                                                         \
    {                                                                                                        \
        static __typeof__(name) *next;                                                                       \
        if (!__atomic_load_n(&next, __ATOMIC_RELAXED))                                                       \
            __atomic_store_n(&next, (__typeof__(name) *)dlsym(RTLD_NEXT, #name), __ATOMIC_RELAXED);          \
        return (applies) && socket_faults != SOCKETS_FAIL && should_fail(#name, __builtin_return_address(0)) \
                   ? failure                                                                                 \
                   : __atomic_load_n(&next, __ATOMIC_RELAXED)(__VA_ARGS__);                                  \
    }
#define WRAP(...) WRAP_IF(true, __VA_ARGS__)
#define WRAP_OWN(...) WRAP_IF(!is_made_for_ucx(__builtin_return_address(0)), __VA_ARGS__)
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
WRAP(void *, malloc, NULL, (size_t a), a)
WRAP(void *, calloc, NULL, (size_t a, size_t b), a, b)
WRAP(void *, reallocarray, NULL, (void *a, size_t b, size_t c), a, b, c)
WRAP(void *, aligned_alloc, NULL, (size_t a, size_t b), a, b)
WRAP(char *, strdup, NULL, (const char *a), a)
WRAP(int, vasprintf, -1, (char **a, const char *b, va_list c), a, b, c)
WRAP(void *, tsearch, NULL, (const void *a, void **b, __compar_fn_t c), a, b, c)
WRAP(FILE *, open_memstream, NULL, (char **a, size_t *b), a, b)
WRAP_OWN(DIR *, opendir, NULL, (const char *a), a)
WRAP(int, pthread_create, EAGAIN, (pthread_t *a, const pthread_attr_t *b, void *(*c)(void *), void *d), a, b, c, d)
WRAP(int, memfd_create, -1, (const char *a, unsigned b), a, b)
WRAP(int, ftruncate, -1, (int a, off_t b), a, b)
WRAP(int, fstat, -1, (int a, struct stat *b), a, b)
WRAP(void *, mmap, MAP_FAILED, (void *a, size_t b, int c, int d, int e, off_t f), a, b, c, d, e, f)
WRAP(int, madvise, -1, (void *a, size_t b, int c), a, b, c)
WRAP_OWN(int, socket, -1, (int a, int b, int c), a, b, c)
WRAP(int, bind, -1, (int a, __CONST_SOCKADDR_ARG b, socklen_t c), a, b, c)
WRAP(int, listen, -1, (int a, int b), a, b)
WRAP(int, connect, -1, (int a, __CONST_SOCKADDR_ARG b, socklen_t c), a, b, c)
WRAP_OWN(int, accept4, -1, (int a, __SOCKADDR_ARG b, socklen_t *c, int d), a, b, c, d)
WRAP(int, getsockopt, -1, (int a, int b, int c, void *d, socklen_t *e), a, b, c, d, e)
WRAP(ssize_t, sendmsg, -1, (int a, const struct msghdr *b, int c), a, b, c)
WRAP(ssize_t, recvmsg, -1, (int a, struct msghdr *b, int c), a, b, c)
WRAP(int, getifaddrs, -1, (struct ifaddrs **a), a)
WRAP(int, getentropy, -1, (void *a, size_t b), a, b)
WRAP_OWN(int, eventfd, -1, (unsigned a, int b), a, b)
WRAP_OWN(int, timerfd_create, -1, (int a, int b), a, b)
WRAP_OWN(int, epoll_create1, -1, (int a), a)
WRAP(char *, realpath, NULL, (const char *a, char *b), a, b)
WRAP(ssize_t, pread, -1, (int a, void *b, size_t c, off_t d), a, b, c, d)
WRAP(int, getsockname, -1, (int a, __SOCKADDR_ARG b, socklen_t *c), a, b, c)
WRAP(int, setsockopt, -1, (int a, int b, int c, const void *d, socklen_t e), a, b, c, d, e)
WRAP(int, pthread_setspecific, ENOMEM, (pthread_key_t a, const void *b), a, b)
/* Only EPOLL_CTL_ADD allocates in the kernel, so the other operations cannot fail with ENOMEM. */
WRAP_IF(b == EPOLL_CTL_ADD, int, epoll_ctl, -1, (int a, int b, int c, struct epoll_event *d), a, b, c, d)
WRAP(ssize_t, process_vm_readv, -1,
     (pid_t a, const struct iovec *b, unsigned long c, const struct iovec *d, unsigned long e, unsigned long f),
     a, b, c, d, e, f)
WRAP(ssize_t, process_vm_writev, -1,
     (pid_t a, const struct iovec *b, unsigned long c, const struct iovec *d, unsigned long e, unsigned long f),
     a, b, c, d, e, f)
/* clang-format on */

/* open and fcntl take at most one optional argument, which the ABI passes in a register, so a long can forward it. */
#define WRAP_VARIADIC(name, first_type)                                                         \
    NO_SANITIZE int name(first_type first, int second, ...)                                     \
    {                                                                                           \
        va_list rest;                                                                           \
        va_start(rest, second);                                                                 \
        long third = va_arg(rest, long);                                                        \
        va_end(rest);                                                                           \
        return socket_faults != SOCKETS_FAIL && should_fail(#name, __builtin_return_address(0)) \
                   ? -1                                                                         \
                   : ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))(first, second, third);       \
    }

WRAP_VARIADIC(open, const char *)
WRAP_VARIADIC(fcntl, int)

#ifdef __SANITIZE_ADDRESS__
/*
 * The first backtrace makes the dynamic loader allocate a list that it keeps where LeakSanitizer does not look. The
 * sanitizer excuses the loader's allocations, but does not recognise one that has come through the malloc above.
 */
__attribute__((constructor)) static void load_unwinder(void)
{
    __lsan_disable();
    backtrace(&(void *){0}, 1);
    __lsan_enable();
}
#endif
