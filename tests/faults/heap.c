/* mcax_alloc and the library's shared mappings: forks, core dumps, and the limits that the kernel puts on them. */
#include "inject.h"
#include "verify/harness.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE ((size_t)getpagesize())

/* Enough blocks for the later ones to share mappings. */
enum { MANY_BLOCKS = 1200, MAX_MAPPINGS = 1200 };

/* Checks that the block starts as zeroes, and fills it with `value`. */
static char *new_block(const struct side *side, size_t size, int value)
{
    char *block = library_memory.allocate(side->mcax, size);
    EXPECT(block[0] == 0 && memcmp(block, block + 1, size - 1) == 0);
    return memset(block, value, size);
}

static void expect_refusal(const struct side *side, size_t size, const char *limit)
{
    void *memory = &memory;
    EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_alloc(side->mcax, size, &memory));
    EXPECT_TEXT(limit, strstr(mcax_last_error(), limit) ? limit : mcax_last_error());
    EXPECT(!memory);
}

static void set_limit(int resource, rlim_t value)
{
    struct rlimit limit;
    EXPECT(getrlimit(resource, &limit) == 0 && setrlimit(resource, &(struct rlimit){value, limit.rlim_max}) == 0);
}

/* A mapping of one of the library's files. */
struct mapping {
    char *start;
    size_t size;
    bool is_heap, is_life_token, is_dumped, is_inherited;
};

static size_t list_mappings(struct mapping list[MAX_MAPPINGS])
{
    FILE *maps = fopen("/proc/self/smaps", "re");
    EXPECT(maps);
    size_t count = 0;
    struct mapping *latest = NULL;
    for (char line[MAX_TEXT], *dash; fgets(line, sizeof line, maps);) {
        if (strstr(line, "/memfd:mcax-")) {
            EXPECT(count < MAX_MAPPINGS);
            const uintptr_t start = strtoull(line, &dash, 16), end = strtoull(dash + 1, NULL, 16);
            latest = &list[count++];
            /* NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel gives numbers */
            *latest = (struct mapping){(char *)start, end - start, strstr(line, "mcax-heap") != NULL,
                                       strstr(line, "mcax-life") != NULL};
        } else if (latest && strstr(line, "VmFlags:")) {
            latest->is_dumped = !strstr(line, " dd");
            latest->is_inherited = !strstr(line, " dc");
            latest = NULL;
        }
    }
    fclose(maps);
    return count;
}

/* The memory that the heap's files take, and how many they are. */
static size_t heap_bytes(size_t *files)
{
    DIR *folder = opendir("/proc/self/fd");
    EXPECT(folder);
    size_t bytes = 0;
    *files = 0;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        char target[MAX_TEXT] = "";
        struct stat about;
        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) > 0 && strstr(target, "mcax-heap") &&
            fstatat(dirfd(folder), entry->d_name, &about, 0) == 0) {
            bytes += (size_t)about.st_blocks * S_BLKSIZE;
            ++*files;
        }
    }
    closedir(folder);
    return bytes;
}

/* Has the peer, in read_blocks, check that the block is full of `value`. Its remote and its mapping stay. */
static void show_block(struct side *side, char *block, size_t size, int value)
{
    channel_send(side, (uint64_t)value);
    mcax_region_t *region = publish_region(side, block, size, MCAX_READ);
    channel_barrier(side);
    OK(mcax_deregister(region, patience_ms()));
}

static void read_blocks(struct side *side)
{
    for (uint64_t value; (value = channel_recv(side)) != 0; channel_barrier(side)) {
        mcax_remote_t *remote = attach_on_any_path(side);
        const size_t size = mcax_remote_size(remote);
        char *bytes = malloc(size);
        EXPECT_TEXT("smcuda:mapped", mcax_remote_path(remote));
        OK(mcax_get(remote, 0, bytes, size, NULL));
        EXPECT(bytes[0] == (char)value && memcmp(bytes, bytes + 1, size - 1) == 0);
        free(bytes);
    }
}

static void own_block(struct side *side)
{
    side->memory = &library_memory;
    own_region(side);
}

/* ---- Forks and core dumps ---- */

/* Maps memory there unless something is mapped already. It may run before a sanitizer has recovered from a fork. */
NO_SANITIZE static bool take_address(void *address)
{
    const long flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    return syscall(SYS_mmap, address, 1L, (long)PROT_READ, flags, -1L, 0L) != -1;
}

static void *wanted_by_early_handler;
static bool has_early_handler_failed;

NO_SANITIZE static void run_early_handler(void)
{
    has_early_handler_failed = wanted_by_early_handler && !take_address(wanted_by_early_handler);
}

/* Registers a fork handler before libmcax does, as a library that was loaded earlier would. */
NO_SANITIZE static void register_early_handler(void)
{
    pthread_atfork(NULL, NULL, run_early_handler);
}
__attribute__((used, section(".preinit_array"))) static void (*const before_libraries)(void) = register_early_handler;

/* A system call fails with EFAULT where the process itself would fault. */
static void expect_children_to_fault(const struct mapping *list, size_t count, int generations)
{
    pid_t child = 0;
    for (int i = 0; i < generations && (child = fork()) == 0; i++) {
        static struct mapping inherited[MAX_MAPPINGS];
        int ends[2];
        EXPECT(has_early_handler_failed && pipe(ends) == 0);
        for (const struct mapping *mapping = list; mapping < list + count; mapping++) {
            char *last = mapping->start + mapping->size - PAGE;
            if (mapping->is_life_token) /* nothing ever points into it */
                continue;
            EXPECT(!take_address(mapping->start) && write(ends[1], mapping->start, 1) < 0 && errno == EFAULT);
            EXPECT(!take_address(last) && write(ends[1], last, 1) < 0 && errno == EFAULT);
        }
        EXPECT_EQUAL(0, list_mappings(inherited));
    }
    int status = -1;
    EXPECT(child == 0 || (waitpid(child, &status, 0) == child && status == 0));
}

static void fork_with_blocks(struct side *side)
{
    static struct mapping list[MAX_MAPPINGS];
    mcax_remote_t *remote = attach_on_any_path(side);
    char *large = wanted_by_early_handler = new_block(side, 4 * MIB, 1);
    for (int i = 0; i < MANY_BLOCKS; i++)
        library_memory.allocate(side->mcax, 1);
    char *freed = new_block(side, 3 * MIB, 1);
    OK(mcax_free(side->mcax, freed));
    EXPECT(take_address(freed));

    const pid_t lead = getpid();
    expect_children_to_fault(list, list_mappings(list), 2);
    EXPECT_EQUAL(0, *freed); /* what has taken a freed block's place is inherited as usual */
    if (getpid() != lead)
        _exit(EXIT_SUCCESS);
    for (size_t i = list_mappings(list); i-- > 0;)
        EXPECT(!list[i].is_inherited);
    EXPECT_EQUAL(1, *large);
    read_and_write(side, remote);
}

static void look_at_dump_flags(struct side *side)
{
    static struct mapping list[MAX_MAPPINGS];
    const char *own = new_block(side, PAGE, 1);
    attach_on_any_path(side);
    const size_t count = list_mappings(list);
    size_t blocks = 0;
    for (size_t i = 0; i < count; i++) {
        EXPECT_EQUAL(list[i].start == own, list[i].is_dumped);
        blocks += list[i].is_heap;
    }
    EXPECT_EQUAL(2, blocks);
    EXPECT(count >= blocks + 4); /* two mailboxes and two doorbells */
}

/* ---- Reusing freed memory ---- */

/* The peer still maps each freed block when its range is given out again. SIGXFSZ would kill the process. */
static void churn_under_file_limit(struct side *side)
{
    size_t files;
    uint64_t random = 1;
    set_limit(RLIMIT_FSIZE, 6 * MIB);
    char *kept = new_block(side, PAGE, 100);
    for (int round = 1; round <= 12; round++) {
        const size_t size = MIB + random_below(&random, 2 * MIB);
        char *block = new_block(side, size, round);
        show_block(side, block, size, round);
        OK(mcax_free(side->mcax, block));
    }
    EXPECT_EQUAL(PAGE, heap_bytes(&files));
    EXPECT_EQUAL(1, files);
    show_block(side, kept, PAGE, 100);
    OK(mcax_free(side->mcax, kept));

    /* With every other block freed, no gap holds the 3 MiB that the limit still allows. */
    char *blocks[6];
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        blocks[i] = new_block(side, MIB, 1);
    expect_refusal(side, 1, "ulimit -f");
    for (size_t i = 0; i < COUNT_OF(blocks); i += 2)
        OK(mcax_free(side->mcax, blocks[i]));
    expect_refusal(side, 3 * MIB + 1, "ulimit -f");
    char *rest = new_block(side, 3 * MIB, 2);
    show_block(side, rest, 3 * MIB, 2);
    show_block(side, blocks[1], MIB, 1);
    OK(mcax_free(side->mcax, rest));
    EXPECT_EQUAL(3 * MIB, heap_bytes(&files));
    EXPECT_EQUAL(1, files);
    channel_send(side, 0);
}

/* Makes fallocate and MADV_REMOVE fail in this thread, as they do under gVisor. */
static void forbid_holes(void)
{
    struct sock_filter program[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fallocate, 4, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_madvise, 0, 2),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MADV_REMOVE, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
    };
    EXPECT(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT_OF(program), program}) == 0);
}

static void churn_without_holes(struct side *side)
{
    static char *small[MANY_BLOCKS];
    size_t files;
    forbid_holes();
    char *kept = new_block(side, PAGE, 100);
    for (int round = 1; round <= 12; round++) {
        const size_t size = (size_t)round * 100 * KIB; /* no block fits where the one before it was */
        char *block = new_block(side, size, round);
        show_block(side, block, size, round);
        OK(mcax_free(side->mcax, block));
        EXPECT_EQUAL(PAGE + size + -size % PAGE, heap_bytes(&files));
    }
    for (size_t i = 0; i < MANY_BLOCKS; i++)
        small[i] = new_block(side, PAGE, 1);
    for (size_t i = MANY_BLOCKS - 100; i < MANY_BLOCKS; i++) {
        OK(mcax_free(side->mcax, small[i]));
        small[i] = new_block(side, PAGE, 2);
    }
    EXPECT_EQUAL((MANY_BLOCKS + 1) * PAGE, heap_bytes(&files));
    show_block(side, kept, PAGE, 100);

    OK(mcax_free(side->mcax, kept));
    for (size_t i = 0; i < MANY_BLOCKS; i++)
        OK(mcax_free(side->mcax, small[i]));
    EXPECT_EQUAL(0, heap_bytes(&files));
    channel_send(side, 0);
}

/* Once with no file yet, and once with one. A call whose huge pages fail still succeeds. */
static void fail_each_step(struct side *side)
{
    for (int round = 0; round < 2; round++) {
        const size_t mappings = count_resources().mappings;
        void *memory = NULL;
        for (int64_t nth = 1; !memory; nth++) {
            set_failure_note("call %d", (int)nth);
            inject_at(nth);
            const mcax_status_t status = mcax_alloc(side->mcax, 4 * MIB, &memory);
            inject_at(0);
            EXPECT_EITHER(MCAX_OK, MCAX_NO_RESOURCE, status);
            if (status == MCAX_OK && injected() && OK(mcax_free(side->mcax, memory)) == MCAX_OK)
                memory = NULL;
            EXPECT_EQUAL(mappings + (memory != NULL), count_resources().mappings);
            if (round == 1)
                OK(mcax_free(side->mcax, new_block(side, PAGE, 1)));
        }
    }
    set_limit(RLIMIT_FSIZE, 9 * MIB); /* the failures have left no bytes counted as live */
    new_block(side, MIB, 1);
}

/* ---- Many blocks ---- */

static size_t size_of_block(size_t index)
{
    return index % 100 == 0 ? 1 + index % 7 * 20 * KIB : 1 + index % PAGE;
}

/* Freeing every other block must not split mappings either. */
static void allocate_many_blocks(struct side *side)
{
    const size_t count = is_full_run() ? 100000 : 4000, before = count_resources().mappings;
    char **blocks = calloc(count, sizeof *blocks);
    for (size_t i = 0; i < count; i++)
        blocks[i] = new_block(side, size_of_block(i), 1 + (int)(i % 100));
    for (size_t i = 0; i < count; i += 2)
        OK(mcax_free(side->mcax, blocks[i]));
    EXPECT_BELOW(MANY_BLOCKS + count / 50, count_resources().mappings);
    for (size_t i = 0; i < count; i += 2)
        blocks[i] = new_block(side, size_of_block(i), 1 + (int)(i % 100));

    show_block(side, blocks[count - 1], size_of_block(count - 1), 100);
    channel_send(side, 0);
    channel_barrier(side);
    for (size_t i = 0; i < count; i++) {
        EXPECT(blocks[i][0] == (char)(1 + i % 100) && blocks[i][size_of_block(i) - 1] == blocks[i][0]);
        OK(mcax_free(side->mcax, blocks[i]));
    }
    free((void *)blocks);
    EXPECT_BELOW(before + 3, count_resources().mappings); /* a dormant remote takes one, each way */
    EXPECT_EQUAL(0, heap_bytes(&(size_t){0}));
}

static void map_only_one_block(struct side *side)
{
    static struct mapping list[MAX_MAPPINGS];
    read_blocks(side);
    size_t mapped = 0;
    for (size_t i = list_mappings(list); i-- > 0;)
        mapped += list[i].is_heap ? list[i].size : 0;
    EXPECT_EQUAL(PAGE, mapped);
    channel_barrier(side);
}

/* The kernel gives pages to unused slots too after mlockall, or if it backs all shared memory with huge pages. */
static void free_resident_slots(struct side *side)
{
    static struct mapping list[MAX_MAPPINGS];
    size_t files;
    for (int i = 0; i < MANY_BLOCKS; i++)
        library_memory.allocate(side->mcax, PAGE);
    const size_t before = heap_bytes(&files);
    char *block = new_block(side, 2 * PAGE, 1);
    for (size_t i = list_mappings(list); i-- > 0;)
        if (list[i].start == block)
            memset(block, 0, list[i].size);
    EXPECT(heap_bytes(&files) > before + 2 * PAGE);
    EXPECT(syscall(SYS_mlock, block, PAGE) == 0); /* MADV_REMOVE then fails. The sanitizers ignore mlock itself */
    OK(mcax_free(side->mcax, block));
    EXPECT_EQUAL(before, heap_bytes(&files));
}

static void register_past_the_end(struct side *side)
{
    mcax_region_t *region = NULL;
    for (int i = 0; i < MANY_BLOCKS; i++) {
        char *block = library_memory.allocate(side->mcax, 2 * PAGE);
        EXPECT_ERROR(side, MCAX_INVALID, mcax_register(side->mcax, block, 2 * PAGE + 1, MCAX_READ, &region));
        EXPECT(strstr(mcax_last_error(), "run 1 bytes past the end"));
        const mcax_range_t ranges[] = {{block, PAGE}, {block + PAGE, 2 * PAGE}};
        EXPECT_STATUS(MCAX_INVALID, mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), 0, &region));
        OK(mcax_register(side->mcax, block + PAGE, PAGE, MCAX_READ, &region));
        OK(mcax_deregister(region, 0));
        EXPECT(i % 10 != 0 || mcax_free(side->mcax, block) == MCAX_OK);
    }
}

/* ---- A mock /proc ---- */

/* For a BARE case, before it opens its context, whose threads then share the namespace. */
static void enter_mount_namespace(void)
{
    if (geteuid() != 0)
        skip_case("a mount namespace needs root");
    EXPECT(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
}

/* Creates the folders that lead to it too. */
__attribute__((format(printf, 3, 4))) static void write_file(const char *folder, const char *name, const char *format,
                                                             ...)
{
    char path[MAX_TEXT];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        EXPECT(access(path, F_OK) == 0 || mkdir(path, 0700) == 0);
    }
    FILE *file = fopen(path, "we");
    va_list arguments;
    va_start(arguments, format);
    EXPECT(file && vfprintf(file, format, arguments) > 0 && fclose(file) == 0);
    va_end(arguments);
}

enum { CGROUP_V1, CGROUP_V2 };

/* The sizes are in MiB, and a limit of 0 is none. `lowest_limit` is that of this level and those above it. */
static void mock_cgroup(const char *folder, size_t limit, size_t lowest_limit, size_t used, size_t cached)
{
    if (this_case->variant == CGROUP_V1) {
        const size_t bytes = lowest_limit ? lowest_limit * MIB : (size_t)INT64_MAX - 4095;
        write_file(folder, "memory.usage_in_bytes", "%zu\n", used * MIB);
        write_file(folder, "memory.memsw.usage_in_bytes", "%zu\n", used * MIB);
        write_file(folder, "memory.stat",
                   "active_file 0\nhierarchical_memory_limit %zu\nhierarchical_memsw_limit %zu\n"
                   "total_inactive_file %zu\ntotal_active_file %zu\n",
                   bytes, bytes, cached * MIB / 2, cached * MIB / 2);
        return;
    }
    write_file(folder, "memory.max", limit ? "%zu\n" : "max\n", limit * MIB);
    write_file(folder, "memory.current", "%zu\n", used * MIB);
    write_file(folder, "memory.swap.max", "0\n");
    write_file(folder, "memory.stat", "file %zu\ninactive_file %zu\nactive_file %zu\n", used * MIB, cached * MIB / 2,
               cached * MIB / 2);
}

/* The mount shows only /pod and below, as in a container. The blocks are never touched, and must count all the same. */
static void allocate_in_cgroup(struct side *side)
{
    const char *top = "/proc/the cgroups", *job = "/proc/the cgroups/job", *task = "/proc/the cgroups/job/task";
    const bool is_v1 = this_case->variant == CGROUP_V1;
    enter_mount_namespace();
    open_context(side, "alloc_huge_pages=false");
    EXPECT(mount("tmpfs", "/proc", "tmpfs", 0, NULL) == 0);
    write_file("/proc/self", "cgroup", "5:cpu:/other\n%s\n",
               is_v1 ? "4:hugetlb,memory:/pod/job/task\n0::/other" : "0::/pod/job/task");
    write_file("/proc/self", "mountinfo",
               "30 20 0:30 /pod /proc/the\\040cgroups rw shared:9 - %s\n"
               "31 20 0:31 / /proc/cpu rw - cgroup cgroup rw,cpu\n32 20 0:30 /po /proc/other rw - %s\n",
               is_v1 ? "cgroup cgroup rw,hugetlb,memory" : "cgroup2 none rw",
               is_v1 ? "cgroup cgroup rw,hugetlb,memory" : "cgroup2 none rw");

    mock_cgroup(top, 1000, 1000, 400, 100);
    mock_cgroup(job, 300, 300, 200, 100);
    mock_cgroup(task, 0, 300, 10, 0);
    expect_refusal(side, 200 * MIB,
                   is_v1 ? "memory.limit_in_bytes of /proc/the cgroups/job" : "memory.max of /proc/the cgroups/job");
    EXPECT(strstr(mcax_last_error(), "200 MiB are left of its limit of 300 MiB") && !strstr(mcax_last_error(), "task"));
    void *first = library_memory.allocate(side->mcax, 150 * MIB), *memory = NULL;
    expect_refusal(side, 60 * MIB, "memory cgroup");
    size_t small = 0;
    while (small < 100 && mcax_alloc(side->mcax, MIB, &memory) == MCAX_OK)
        small++;
    EXPECT_EQUAL(47, small); /* the rest is for page tables, and for making a huge page */
    OK(mcax_free(side->mcax, first));
    OK(mcax_free(side->mcax, library_memory.allocate(side->mcax, 100 * MIB)));

    mock_cgroup(top, 1000, 1000, 900, 0);
    expect_refusal(side, 100 * MIB, "100 MiB are left of its limit of 1000 MiB");
    if (!is_v1) /* in version 1 a level's own figure is final: with use_hierarchy off, no limit above it applies */
        mock_cgroup(top, 0, 0, 900, 0);
    mock_cgroup(job, 0, 0, 200, 0);
    mock_cgroup(task, 0, 0, 10, 0);
    library_memory.allocate(side->mcax, 1000 * MIB);
    EXPECT(umount("/proc") == 0);
    close_context(side);
}

/* ---- Too many mappings, or too few descriptors, for a peer's blocks ---- */

enum { FEW_MAPPINGS, NO_DESCRIPTORS };
enum { LENT_BLOCKS = 40, MAX_MAP_COUNT = 40 };

static size_t count_in_file(int fd, const char *text)
{
    static char contents[64 * KIB];
    const ssize_t size = pread(fd, contents, sizeof contents - 1, 0);
    EXPECT(size >= 0);
    contents[size] = '\0';
    size_t count = 0;
    for (const char *at = contents; (at = strstr(at, text)); at++)
        count++;
    return count;
}

static void attach_past_a_limit(struct side *side)
{
    const bool lacks_mappings = this_case->variant == FEW_MAPPINGS;
    *side = start_peer(side, 0);
    if (lacks_mappings)
        enter_mount_namespace();
    open_context(side, NULL);
    connect_sides(side);
    struct buffer *buffer = buffer_new(side, SMALL, BLANK);
    struct rlimit usual;
    const int log = memfd_create("log", MFD_CLOEXEC), original = dup(STDERR_FILENO);
    EXPECT(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    if (lacks_mappings) {
        EXPECT(mount("tmpfs", "/proc/sys/vm", "tmpfs", 0, NULL) == 0);
        write_file("/proc/sys/vm", "max_map_count", "%d\n", MAX_MAP_COUNT);
    }
    EXPECT(dup2(log, STDERR_FILENO) == STDERR_FILENO);
    if (!lacks_mappings)
        set_limit(RLIMIT_NOFILE, STDERR_FILENO + 1);
    for (int i = 0; i < LENT_BLOCKS; i++) {
        OK(mcax_get(attach_on_any_path(side), 0, buffer->data, SMALL, NULL));
        EXPECT(has_pattern(buffer, TARGET_SEED));
        fill(buffer, BLANK);
    }
    set_limit(RLIMIT_NOFILE, usual.rlim_cur);
    EXPECT(dup2(original, STDERR_FILENO) == STDERR_FILENO);
    EXPECT_EQUAL(1, count_in_file(log, "slower path"));
    EXPECT_EQUAL(1, count_in_file(log, lacks_mappings ? "vm.max_map_count" : "ulimit -n"));
    EXPECT_BELOW(lacks_mappings ? MAX_MAP_COUNT / 2 : 1, counter_of(side, "btl_smcuda_mappings"));

    if (lacks_mappings) { /* the peer's blocks have left room for some of this side's own */
        size_t own = 0;
        for (void *memory; own < MAX_MAP_COUNT && mcax_alloc(side->mcax, 1, &memory) == MCAX_OK;)
            own++;
        EXPECT(own >= MAX_MAP_COUNT / 4 - 2 && own <= MAX_MAP_COUNT / 4 + 1);
        expect_refusal(side, 1, "vm.max_map_count, which is 40");
        write_file("/proc/sys/vm", "max_map_count", "%d\n", 2 * MAX_MAP_COUNT);
        new_block(side, 1, 1);
    }
    dismiss_peer(side);
    close_context(side);
}

static void lend_blocks(struct side *side)
{
    open_and_connect(side, NULL);
    side->memory = &library_memory;
    for (int i = 0; i < LENT_BLOCKS; i++)
        publish_new_region(side, SMALL, MCAX_READ);
}

const struct test_case heap_cases[] = {
    {"forked_children_always_fault",
     "No child, grandchild or earlier fork handler can map anything where a block or another shared mapping was.",
     fork_with_blocks, own_block, FIRST_ONLY},
    {"only_own_blocks_are_dumped", "A core dump leaves out a peer's blocks, and all that carries messages.",
     look_at_dump_flags, own_block, FIRST_ONLY},
    {"file_limit_applies_to_live_blocks", "Blocks may fill `ulimit -f`, whatever was allocated and freed before.",
     churn_under_file_limit, read_blocks, FIRST_ONLY},
    {"memory_is_reused_without_holes", "Where holes cannot be punched, freed memory is given out again, as zeroes.",
     churn_without_holes, read_blocks, FIRST_ONLY},
    {"failed_alloc_changes_nothing", "Whichever step of mcax_alloc fails, nothing is leaked and the next call works.",
     fail_each_step, .flags = FIRST_ONLY},
    {"small_blocks_share_mappings",
     "Many small blocks take few mappings, and a peer still maps only the one it is given.", allocate_many_blocks,
     map_only_one_block, FIRST_ONLY},
    {"unused_slots_are_returned", "The last block of a shared mapping takes all of that mapping's pages with it.",
     free_resident_slots, .flags = FIRST_ONLY},
    {"range_past_a_block_is_refused", "A range that runs past the end of its block gives MCAX_INVALID.",
     register_past_the_end, .flags = FIRST_ONLY},
    {"alloc_fits_cgroup_v1", "mcax_alloc refuses what any level of a version 1 memory cgroup could not hold.",
     allocate_in_cgroup, NULL, BARE | FIRST_ONLY, CGROUP_V1},
    {"alloc_fits_cgroup_v2", "mcax_alloc refuses what any level of a version 2 memory cgroup could not hold.",
     allocate_in_cgroup, NULL, BARE | FIRST_ONLY, CGROUP_V2},
    {"blocks_leave_mappings_to_the_program",
     "Near vm.max_map_count, a peer's blocks take another path with one warning, and mcax_alloc names that limit.",
     attach_past_a_limit, lend_blocks, BARE | FIRST_ONLY, FEW_MAPPINGS},
    {"unmappable_blocks_warn_once", "With no descriptor left, a peer's blocks take another path, with one warning.",
     attach_past_a_limit, lend_blocks, BARE | FIRST_ONLY, NO_DESCRIPTORS},
    {0},
};
