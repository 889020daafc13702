/* Imitating older kernels, and what ordinary memory costs on each. */
#include "kinds.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ANY_ARGUMENTS = -1 };

/* Applies `action` to a system call in every thread, if its argument with this index has this value. */
static void filter_call(unsigned call, int argument, uint32_t value, uint32_t action)
{
    const bool is_any = argument == ANY_ARGUMENTS;
    const size_t offset = is_any ? offsetof(struct seccomp_data, nr)
                                 : offsetof(struct seccomp_data, args) + (size_t)argument * sizeof(uint64_t);
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (uint32_t)offset),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, is_any ? call : value, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const struct sock_fprog program = {COUNT_OF(steps), steps};
    EXPECT(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    EXPECT(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) == 0);
}

static void imitate_kernel(enum kernel kernel)
{
    if (kernel >= BEFORE_6_11)
        filter_call(SYS_ioctl, 1, _IOWR('f', 17, char[104]), SECCOMP_RET_ERRNO | ENOTTY);
    if (kernel < SANDBOXED)
        return;
    filter_call(SYS_madvise, 2, MADV_POPULATE_READ, SECCOMP_RET_ERRNO | EINVAL);
    filter_call(SYS_madvise, 2, MADV_POPULATE_WRITE, SECCOMP_RET_ERRNO | EINVAL);
    filter_call(SYS_process_vm_readv, ANY_ARGUMENTS, 0, SECCOMP_RET_ERRNO | EPERM);
    filter_call(SYS_process_vm_writev, ANY_ARGUMENTS, 0, SECCOMP_RET_ERRNO | EPERM);
    filter_call(SYS_mremap, 3, 0, SECCOMP_RET_ERRNO | ENOSYS);
}

void forbid_guarded_writes(void)
{
    filter_call(SYS_process_vm_readv, 0, (uint32_t)getpid(), SECCOMP_RET_KILL_PROCESS);
    filter_call(SYS_futex, 1, FUTEX_WAKE_OP_PRIVATE, SECCOMP_RET_KILL_PROCESS);
    filter_call(SYS_madvise, 2, MADV_POPULATE_WRITE, SECCOMP_RET_KILL_PROCESS);
}

void connect_on_kernel(struct side *side)
{
    if (is_lead(side))
        imitate_kernel(this_case->variant);
    open_and_connect(side, NULL);
}

/* ---- Registration ---- */

static uint64_t count_bytes_read(void)
{
    char line[64];
    FILE *file = fopen("/proc/thread-self/io", "re");
    EXPECT(file && fgets(line, sizeof line, file) && strncmp(line, "rchar:", 6) == 0);
    fclose(file);
    return strtoull(line + 6, NULL, 10);
}

/* They lie below those that exist, and so come first in /proc/self/maps. */
static void add_mappings(size_t count)
{
    const size_t page = (size_t)getpagesize();
    char *memory = map_parts(count * page / PART + 1);
    for (size_t i = 0; i < count; i += 2)
        EXPECT(mprotect(memory + i * page, page, PROT_READ) == 0);
}

/* The sparse region is two mappings, as a NumPy array is. */
static void register_among_many_mappings(struct side *side)
{
    enum { MAPPINGS = 2000, LINE_SIZE = 40, RANGES = 100 };
    const size_t sparse_size = (size_t)64 << 30;
    imitate_kernel(this_case->variant);
    open_context(side, NULL);
    char *sparse = mmap(NULL, sparse_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    EXPECT(sparse != MAP_FAILED && madvise(sparse + PART, sparse_size - PART, MADV_DONTDUMP) == 0);
    void *block;
    OK(mcax_alloc(side->mcax, PART, &block));
    const int file = memfd_create("file", MFD_CLOEXEC);
    EXPECT(ftruncate(file, PART) == 0);
    char *shared = mmap(NULL, PART, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    EXPECT(shared != MAP_FAILED && close(file) == 0);
    add_mappings(MAPPINGS);

    mcax_range_t ranges[RANGES] = {{sparse, sparse_size}, {&ranges, sizeof ranges}, {shared + PART / 3, KIB}};
    for (size_t i = 3; i < RANGES; i++)
        ranges[i] = (mcax_range_t){buffer_new(side, KIB, BLANK)->data, KIB};
    mcax_region_t *region;
    const int64_t resident = process_status("VmRSS");
    uint64_t before = count_bytes_read();
    OK(mcax_register(side->mcax, block, PART, READ_WRITE, &region));
    EXPECT_BELOW(KIB, count_bytes_read() - before);

    before = count_bytes_read();
    OK(mcax_register_ranges(side->mcax, ranges, RANGES, READ_WRITE, &region));
    EXPECT_BELOW(this_case->variant == SANDBOXED ? 3 * MAPPINGS * LINE_SIZE : 2 * KIB, count_bytes_read() - before);
    EXPECT_BELOW(8 * KIB, process_status("VmRSS") - resident);
}

/* The ranges go outwards from the middle of one mapping. Only the first needs a look at one of its pages. */
static void register_neighbours(struct side *side)
{
    enum { RANGES = 256 };
    const size_t page = (size_t)getpagesize();
    imitate_kernel(BEFORE_6_11);
    open_context(side, NULL);
    char *memory = map_parts(RANGES * page / PART);
    madvise(memory, RANGES * page, MADV_NOHUGEPAGE);
    mcax_range_t ranges[RANGES];
    for (size_t i = 0; i < RANGES; i++)
        ranges[i] = (mcax_range_t){memory + (i % 2 ? RANGES / 2 - 1 - i / 2 : RANGES / 2 + i / 2) * page, page};
    mcax_region_t *region;
    OK(mcax_register_ranges(side->mcax, ranges, RANGES, READ_WRITE, &region));

    unsigned char pages[RANGES];
    size_t touched = 0;
    EXPECT(mincore(memory, RANGES * page, pages) == 0);
    for (size_t i = 0; i < RANGES; i++)
        touched += pages[i] & 1;
    EXPECT_BELOW(2, touched);
}

/* A write to the page, even one that changes nothing, would cut it off from its file. */
static void register_private_view(struct side *side)
{
    imitate_kernel(BEFORE_6_11);
    open_context(side, NULL);
    const int file = memfd_create("file", MFD_CLOEXEC);
    EXPECT(ftruncate(file, PART) == 0);
    char *view = mmap(NULL, PART, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    mcax_region_t *region;
    EXPECT(view != MAP_FAILED);
    OK(mcax_register(side->mcax, view, PART, READ_WRITE, &region));
    EXPECT(write(file, "x", 1) == 1 && close(file) == 0);
    EXPECT_EQUAL('x', *view);
}

/* ---- Transfers ---- */

enum { PRIVATE_PART = 1, SHARED_PART, FILE_PART, PARTS };

static void access_ordinary_parts(struct side *side)
{
    connect_on_kernel(side);
    mcax_remote_t *flat = attach_on_any_path(side), *list = attach_on_any_path(side);
    channel_barrier(side);
    expect_writes(side, flat, PRIVATE_PART, MOVES);
    expect_reads(side, flat, SHARED_PART, MOVES);
    expect_writes(side, list, SHARED_PART, MOVES);
    expect_reads(side, list, PRIVATE_PART, MOVES);
}

/* The list also has a file, which must not make its other ranges pay. */
static void own_ordinary_parts(struct side *side)
{
    connect_on_kernel(side);
    char *memory = map_parts(PARTS), *shared = memory + SHARED_PART * PART;
    const int file = memfd_create("file", MFD_CLOEXEC);
    map_file_at(memory + FILE_PART * PART, file);
    close(file);
    EXPECT(mmap(shared, PART, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == shared);
    fill_with_target_seed(side, memory + PRIVATE_PART * PART);
    fill_with_target_seed(side, shared);
    publish_parts(side, memory, FILE_PART, false);
    publish_parts(side, memory, PARTS, true);
    filter_call(SYS_process_vm_readv, 0, (uint32_t)getpid(), SECCOMP_RET_KILL_PROCESS);
    filter_call(SYS_process_vm_writev, 0, (uint32_t)getpid(), SECCOMP_RET_KILL_PROCESS);
    filter_call(SYS_futex, 1, FUTEX_WAKE_OP_PRIVATE, SECCOMP_RET_KILL_PROCESS);
    filter_call(SYS_futex, 1, FUTEX_CMP_REQUEUE_PRIVATE, SECCOMP_RET_KILL_PROCESS);
    channel_barrier(side);
}

#define IN_PACKETS .settings = {"btl_smcuda_use_cma=false"}

const struct test_case cost_cases[] = {
    {"registration_is_cheap", "Registering memory or a memfd reads no list of mappings, and leaves it sparse.",
     register_among_many_mappings, NULL, BARE | FIRST_ONLY, .variant = THIS_KERNEL},
    {"registration_is_cheap_before_linux_6_11", "The same without PROCMAP_QUERY.", register_among_many_mappings, NULL,
     BARE | FIRST_ONLY, .variant = BEFORE_6_11},
    {"registration_reads_mappings_once", "Where that list has to be read, it is read once for all the ranges.",
     register_among_many_mappings, NULL, BARE | FIRST_ONLY, .variant = SANDBOXED},
    {"neighbouring_ranges_are_cheap", "Without PROCMAP_QUERY, the ranges of one mapping share one touched page.",
     register_neighbours, NULL, .flags = BARE | FIRST_ONLY},
    {"registration_copies_no_page", "A private mapping of a file goes on showing that file.", register_private_view,
     NULL, .flags = BARE | FIRST_ONLY},
    {"ordinary_memory_is_not_guarded", "Transfers on anonymous memory make none of the guard's system calls.",
     access_ordinary_parts, own_ordinary_parts, BARE | ONCE_PER_BTL, THIS_KERNEL, IN_PACKETS},
    {"ordinary_memory_before_linux_6_11", "The same without PROCMAP_QUERY.", access_ordinary_parts, own_ordinary_parts,
     BARE | FIRST_ONLY, BEFORE_6_11, IN_PACKETS},
    {0},
};
