/*
 * Usage: copy_rate [--untimed]
 *
 * Times a get of 256 MiB from another process's GPU memory, beside one cuMemcpyDtoDAsync within this process, and
 * checks the bytes. It does so for memory from cuMemAlloc, and for memory that is mapped as PyTorch's expandable
 * segments are. With --untimed, as on the mock driver, it moves less and prints no time.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <mcax.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define HANDLE_SIZE (20 * MIB)
enum { MOST_ROUNDS = 101, AIM_PERCENT = 90, MAX_KEY = 4096 };

/* The macros of cuda.h expand `name` first, so the lookup finds the versioned symbol. */
#define TEXT_OF(token) #token
#define CU(name, ...) expect(((__typeof__(name) *)driver_symbol(TEXT_OF(name)))(__VA_ARGS__) == CUDA_SUCCESS, #name)
#define OK(call) expect((call) == MCAX_OK, #call)

struct trial {
    const char *name;
    CUdeviceptr (*allocate)(size_t size);
    size_t size;
    bool is_timed;
};

static void expect(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "copy_rate: failed: %s (mcax's last error: %s)\n", what, mcax_last_error());
    _exit(EXIT_FAILURE);
}

static void *driver_symbol(const char *name)
{
    static void *driver;
    if (!driver)
        driver = dlopen("libcuda.so.1", RTLD_NOW);
    void *symbol = driver ? dlsym(driver, name) : NULL;
    expect(symbol != NULL, name);
    return symbol;
}

/* ---- Memory, which lasts until the process ends ---- */

static CUdeviceptr allocate_plain(size_t size)
{
    CUdeviceptr memory = 0;
    CU(cuMemAlloc, &memory, size);
    return memory;
}

static CUdeviceptr allocate_expandable(size_t size)
{
    const CUmemLocation gpu = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
    const CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                            .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                            .location = gpu};
    const CUmemAccessDesc access = {.location = gpu, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr memory = 0;
    CU(cuMemAddressReserve, &memory, 64 * HANDLE_SIZE, 0, 0, 0);
    for (size_t at = 0; at < size; at += HANDLE_SIZE) {
        CUmemGenericAllocationHandle handle = 0;
        CU(cuMemCreate, &handle, HANDLE_SIZE, &properties, 0);
        CU(cuMemMap, memory + at, HANDLE_SIZE, 0, handle, 0);
        CU(cuMemSetAccess, memory + at, HANDLE_SIZE, &access, 1);
    }
    return memory;
}

static uint64_t words[MIB / sizeof(uint64_t)];

/* Gives each word the value `first` plus its offset. */
static CUdeviceptr new_buffer(const struct trial *trial, uint64_t first)
{
    const CUdeviceptr memory = trial->allocate(trial->size);
    for (size_t at = 0; at < trial->size; at += sizeof words) {
        for (size_t i = 0; i < sizeof words / sizeof *words; i++)
            words[i] = first + at + i * sizeof *words;
        CU(cuMemcpyHtoD, memory + at, words, sizeof words);
    }
    CU(cuCtxSynchronize);
    return memory;
}

static void expect_words(const struct trial *trial, CUdeviceptr memory, uint64_t first)
{
    for (size_t at = 0; at < trial->size; at += sizeof words) {
        CU(cuMemcpyDtoH, words, memory + at, sizeof words);
        for (size_t i = 0; i < sizeof words / sizeof *words; i++)
            expect(words[i] == first + at + i * sizeof *words, "every byte is right");
    }
}

/* ---- The two processes ---- */

enum { OWNERS_FIRST = 1, OTHER_FIRST };

/* A transfer that would be staged fails. */
static mcax_t *open_context(void)
{
    CUcontext context = NULL;
    CU(cuInit, 0);
    CU(cuDevicePrimaryCtxRetain, &context, 0);
    CU(cuCtxSetCurrent, context);
    mcax_t *mcax = NULL;
    OK(mcax_open((const char *[]){"require_direct=true", NULL}, &mcax));
    return mcax;
}

static void run_owner(const struct trial *trial, int channel)
{
    mcax_t *mcax = open_context();
    mcax_region_t *region = NULL;
    OK(mcax_register(mcax, (void *)(uintptr_t)new_buffer(trial, OWNERS_FIRST), trial->size, MCAX_READ, &region));
    const char *key = mcax_region_key(region);
    expect(write(channel, key, strlen(key)) > 0, "sending the key");
    expect(read(channel, &(char){0}, 1) == 0, "waiting for the initiator to end");
    OK(mcax_close(mcax, MCAX_FOREVER));
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int compare_times(const void *one, const void *other)
{
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

static double median(double *times, size_t count)
{
    qsort(times, count, sizeof *times, compare_times);
    return times[count / 2];
}

/* The plain copy and the get take turns, into the same buffer. So the last get has to replace every word. */
static void run_initiator(const struct trial *trial, int channel)
{
    mcax_t *mcax = open_context();
    const CUdeviceptr source = new_buffer(trial, OTHER_FIRST), sink = trial->allocate(trial->size);
    CUstream stream = NULL;
    CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    char key[MAX_KEY] = "";
    expect(read(channel, key, sizeof key - 1) > 0, "receiving the key");
    mcax_remote_t *remote = NULL;
    OK(mcax_attach(mcax, key, &remote, NULL));

    /* These are looked up beforehand, so that the plain copy's time has no dlsym in it. */
    __typeof__(cuMemcpyDtoDAsync_v2) *copy = driver_symbol("cuMemcpyDtoDAsync_v2");
    __typeof__(cuStreamSynchronize) *synchronize = driver_symbol("cuStreamSynchronize");
    const size_t rounds = trial->is_timed ? MOST_ROUNDS : 1;
    double plain[MOST_ROUNDS], gets[MOST_ROUNDS];
    for (size_t round = 0; round < rounds; round++) {
        const double start = now();
        expect(copy(sink, source, trial->size, stream) == CUDA_SUCCESS && synchronize(stream) == CUDA_SUCCESS,
               "the plain copy");
        const double middle = now();
        OK(mcax_get(remote, 0, (void *)(uintptr_t)sink, trial->size, NULL));
        gets[round] = now() - middle;
        plain[round] = middle - start;
    }
    expect_words(trial, sink, OWNERS_FIRST);

    printf("result: %zu MiB, %s, by %s: every byte is right", trial->size / MIB, trial->name, mcax_remote_path(remote));
    const double get_time = median(gets, rounds), plain_time = median(plain, rounds);
    if (trial->is_timed)
        printf("; %.0f GB/s, %.1f%% of a plain copy (aim: %d%%)", (double)trial->size / get_time * 1e-9,
               100 * plain_time / get_time, AIM_PERCENT);
    putchar('\n');
    OK(mcax_close(mcax, MCAX_FOREVER));
}

/* The parent never starts CUDA, which a forked child could then not use. */
static bool run_trial(const struct trial *trial)
{
    int ends[2];
    pid_t children[2];
    expect(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0, "socketpair");
    for (int i = 0; i < 2; i++) {
        expect((children[i] = fork()) >= 0, "fork");
        if (children[i] > 0)
            continue;
        close(ends[1 - i]);
        (i == 0 ? run_owner : run_initiator)(trial, ends[i]);
        exit(EXIT_SUCCESS);
    }
    close(ends[0]);
    close(ends[1]);
    bool is_ok = true;
    for (int i = 0, status = 0; i < 2; i++)
        is_ok &= waitpid(children[i], &status, 0) == children[i] && status == 0;
    return is_ok;
}

int main(int argc, char **argv)
{
    const bool is_timed = argc < 2 || strcmp(argv[1], "--untimed") != 0;
    const size_t size = (is_timed ? 256 : 22) * MIB;
    bool is_ok = run_trial(&(struct trial){"cudaMalloc", allocate_plain, size, is_timed});
    is_ok &= run_trial(&(struct trial){"expandable segments", allocate_expandable, size, is_timed});
    return is_ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
