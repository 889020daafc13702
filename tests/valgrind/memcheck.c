/*
 * A correct program is quiet under Valgrind's memcheck, and its own mistakes still show. The peer executes itself again
 * under Valgrind, which makes it exit with a failure after any report. The lead runs natively, and writes to it.
 */
#include "verify/harness.h"

#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

struct configuration configurations[] = {
    {.name = "smcuda", .settings = {"btl=smcuda"}, .memory = &malloc_memory, .transport = "smcuda"},
#ifdef WITH_TCP
    {.name = "tcp", .settings = {"btl=tcp"}, .memory = &malloc_memory, .transport = "tcp", .is_full_only = true},
#endif
#ifdef WITH_UCX
    {.name = "ucx",
     .settings = {"btl=ucx", "btl_ucx_rma=native"},
     .variable = "UCX_TLS=sm",
     .memory = &malloc_memory,
     .transport = "ucx",
     .is_full_only = true},
#endif
    {0},
};

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>

enum { SIZE = 2 << 20, TAG = 1 };

static void restart_under_valgrind(void)
{
    char program[PATH_MAX];
    if (RUNNING_ON_VALGRIND)
        return;
    EXPECT(realpath("/proc/self/exe", program));
    execlp("valgrind", "valgrind", "--quiet", "--error-exitcode=9", "--read-inline-info=no", program, "--role",
           this_configuration->name, this_case->name, "0", (char *)NULL);
    fail_at(PLACE_AT(__LINE__), "cannot run valgrind; install the Debian package valgrind");
}

/* One byte past SIZE is never written. */
static char *new_undefined(void)
{
    char *bytes = malloc(SIZE + 1);
    EXPECT(bytes);
    return bytes;
}

static bool is_defined(const char *byte)
{
    unsigned char undefined_bits = 0;
    EXPECT_EQUAL(1, VALGRIND_GET_VBITS(byte, &undefined_bits, 1));
    return undefined_bits == 0;
}

static void expect_written_and_free(char *bytes)
{
    EXPECT_EQUAL(0, VALGRIND_CHECK_MEM_IS_DEFINED(bytes, SIZE));
    EXPECT(host_has_pattern(bytes, 4 * KIB, TARGET_SEED) && !is_defined(bytes + SIZE));
    free(bytes);
}

/* With no destructor run, UCX is still loaded when Valgrind has glibc free its own memory. */
static void skip_destructors(void)
{
    _exit(EXIT_SUCCESS);
}

/*
 * A file may shrink, so the context has the kernel copy from it, with a call whose writes memcheck does not follow. The
 * put first leaves undefined bytes in the buffer that packets are assembled in.
 */
static void get_from_own_file(struct side *side)
{
    enum { FILE_SIZE = 4096 };
    FILE *file = tmpfile();
    EXPECT(file && ftruncate(fileno(file), FILE_SIZE) == 0);
    char *mapped = mmap(NULL, FILE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fileno(file), 0), *got = new_undefined();
    EXPECT(mapped != MAP_FAILED && fclose(file) == 0);
    mcax_region_t *region;
    mcax_remote_t *remote;
    OK(mcax_register(side->mcax, mapped, FILE_SIZE, READ_WRITE, &region));
    OK(mcax_attach(side->mcax, mcax_region_key(region), &remote, NULL));
    EXPECT(strcmp(mcax_remote_path(remote), "self:messages") == 0);
    const mcax_span_t spans[] = {{.size = 100}, {.local = 200, .remote = 200, .size = 100}};
    OK(mcax_putv(remote, got, spans, COUNT_OF(spans), NULL));
    OK(mcax_get(remote, 0, got, FILE_SIZE, NULL));
    EXPECT_EQUAL(0, VALGRIND_CHECK_MEM_IS_DEFINED(got, FILE_SIZE));
    mcax_detach(remote);
    OK(mcax_deregister(region, patience_ms()));
    EXPECT(munmap(mapped, FILE_SIZE) == 0);
    free(got);
}

static void take_bytes(struct side *side)
{
    restart_under_valgrind();
    open_and_connect(side, NULL);
    get_from_own_file(side);
    mcax_remote_t *remote = attach_on_any_path(side);
    do {
        char *got = new_undefined();
        OK(mcax_get(remote, 0, got, SIZE, NULL));
        OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
        expect_written_and_free(got);
    } while (channel_recv(side));

    char *received = new_undefined();
    OK(mcax_recv(side->mcax, side->peer, TAG, received, SIZE + 1, NULL, NULL));
    expect_written_and_free(received);

    char *put = new_undefined(), *only_read = new_undefined();
    mcax_region_t *writable = publish_region(side, put, SIZE, MCAX_WRITE);
    mcax_region_t *readable = publish_region(side, only_read, SIZE, MCAX_READ);
    channel_barrier(side);
    OK(mcax_deregister(writable, patience_ms()));
    OK(mcax_deregister(readable, patience_ms()));
    expect_written_and_free(put);
    EXPECT(!is_defined(only_read));
    free(only_read);
    EXPECT(atexit(skip_destructors) == 0);
}

/* The gets are repeated until this process, which waits meanwhile, has helped with one. */
static void give_bytes(struct side *side)
{
    open_and_connect(side, NULL);
    const struct buffer *source = publish_new_region(side, SIZE, MCAX_READ).buffer;
    const bool can_help = strcmp(this_configuration->transport, "smcuda") == 0;
    for (bool goes_on = true; goes_on;) {
        OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
        goes_on = can_help && counter_of(side, "btl_smcuda_helped_bytes") == 0;
        channel_send(side, goes_on);
    }
    OK(mcax_send(side->mcax, side->peer, TAG, source->data, SIZE, NULL));

    mcax_remote_t *writable = attach_on_any_path(side), *readable = attach_on_any_path(side);
    OK(mcax_put(writable, 0, source->data, SIZE, NULL));
    mcax_detach(writable);
    mcax_detach(readable);
    channel_barrier(side);
}
#else
static void give_bytes(struct side *side)
{
    (void)side;
    skip_case("this needs the Debian package valgrind");
}
#define take_bytes stand_by
#endif

static const struct test_case cases[] = {
    {"written_bytes_are_defined",
     "memcheck reports nothing for loading plugins, or for using the bytes of a get, a message or a peer's put.",
     give_bytes, take_bytes, BARE},
    {0},
};
const struct test_case *const case_tables[] = {cases, NULL};
