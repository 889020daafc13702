/* Where CMA faults, the bytes go in guarded packets: sound memory moves, and memory that is gone gives an error. */
#include "kinds.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { TAG = 1, ODD_PART = 1, PARTS };

static void require_cma(struct side *side)
{
    if (!has_method(side, "cma"))
        skip_with_peer(side, "the kernel forbids process_vm_readv");
}

/* ---- Memory that the kernel does not pin ---- */

static void require_secret_memory(struct side *side)
{
    require_cma(side);
    const int file = (int)syscall(SYS_memfd_secret, 0);
    if (file < 0)
        skip_with_peer(side, "the kernel has no memfd_secret");
    close(file);
}

static char *map_secret_parts(const struct side *side)
{
    char *memory = map_parts(PARTS);
    const int file = (int)syscall(SYS_memfd_secret, 0);
    EXPECT(ftruncate(file, PART) == 0);
    map_file_at(memory + ODD_PART * PART, file);
    fill_with_target_seed(side, memory + ODD_PART * PART);
    close(file);
    return memory;
}

static void count_warning(void *count, int level, const char *line)
{
    (void)level;
    *(atomic_int *)count += strstr(line, "memfd_secret") && strstr(line, "slower");
}

static atomic_int warnings;

static void access_secret_region(struct side *side)
{
    require_secret_memory(side);
    OK(mcax_on_log(side->mcax, count_warning, &warnings));
    channel_barrier(side);
    mcax_remote_t *flat = attach_published(side), *list = attach_published(side);
    for (int i = 0; i < 2; i++) {
        expect_reads(side, i ? flat : list, ODD_PART, MOVES);
        expect_writes(side, i ? flat : list, ODD_PART, MOVES);
    }
    EXPECT_TEXT("smcuda:copy", mcax_remote_path(flat));
    EXPECT(strstr(mcax_remote_path_reason(flat), "memfd_secret"));
    EXPECT_EQUAL(1, warnings);
}

static void own_secret_region(struct side *side)
{
    channel_barrier(side);
    char *memory = map_secret_parts(side);
    publish_parts(side, memory, PARTS, false);
    publish_parts(side, memory, PARTS, true);
}

static void put_into_secret_region(struct side *side)
{
    require_secret_memory(side);
    channel_barrier(side);
    OK(mcax_put(attach_published(side), ODD_PART * PART, buffer_new(side, PART, BLANK)->data, PART, NULL));
    EXPECT_EQUAL(1, metric_of(side, "mcax_operations_total", "kind=\"put\""));
    channel_barrier(side);
}

static void count_guarded_put(struct side *side)
{
    channel_barrier(side);
    publish_parts(side, map_secret_parts(side), PARTS, false);
    channel_barrier(side);
    EXPECT_EQUAL(PART, metric_of(side, "mcax_bytes_total", "kind=\"served_put\""));
    EXPECT_EQUAL(1, metric_of(side, "mcax_operations_total", "kind=\"served_put\""));
}

static void read_device_page(struct side *side)
{
    require_cma(side);
    mcax_remote_t *remote = attach_published(side);
    OK(mcax_get(remote, 0, buffer_new(side, KIB, BLANK)->data, KIB, NULL));
    EXPECT_TEXT("smcuda:copy", mcax_remote_path(remote));
}

/* The kernel's page for clock_gettime is mapped as a device's memory is, with VM_IO and VM_PFNMAP. */
static void own_device_page(struct side *side)
{
    char line[MAX_TEXT];
    FILE *maps = fopen("/proc/self/maps", "re");
    do
        EXPECT(maps && fgets(line, sizeof line, maps));
    while (!strstr(line, "[vvar]"));
    fclose(maps);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel has listed it */
    publish_region(side, (void *)strtoul(line, NULL, 16), KIB, MCAX_READ);
}

/* The kernel reaches the caller's own side of CMA without pinning it, so only the owner's help fails. */
static void use_secret_buffer(struct side *side)
{
    require_secret_memory(side);
    char *secret = map_secret_parts(side) + ODD_PART * PART;
    mcax_remote_t *remote = attach_published(side);
    OK(mcax_get(remote, 1, secret, PART, NULL));
    OK(mcax_put(remote, 0, secret, PART, NULL));
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
}

static void help_with_secret_buffer(struct side *side)
{
    const struct buffer *buffer = publish_new_region(side, PART + 1, READ_WRITE).buffer;
    OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    EXPECT(part_has_pattern(buffer, 0, PART, TARGET_SEED, 1));
}

static void receive_secret_messages(struct side *side)
{
    require_secret_memory(side);
    OK(mcax_on_log(side->mcax, count_warning, &warnings));
    char *secret = map_secret_parts(side) + ODD_PART * PART;
    channel_barrier(side);
    for (int i = 0; i < 2; i++)
        recv_pattern(side, TAG, PART, TARGET_SEED);
    OK(mcax_recv(side->mcax, side->peer, TAG, memset(secret, 0, PART), PART, NULL, NULL));
    EXPECT(host_has_pattern(secret, PART, TARGET_SEED));
    EXPECT_EQUAL(1, warnings);
}

static void send_secret_messages(struct side *side)
{
    channel_barrier(side);
    const char *secret = map_secret_parts(side) + ODD_PART * PART;
    for (int i = 0; i < 3; i++)
        OK(mcax_send(side->mcax, side->peer, TAG, secret, PART, NULL));
}

/* ---- Memory that is gone ---- */

static void access_vanished_region(struct side *side)
{
    require_cma(side);
    mcax_remote_t *flat = attach_published(side), *list = attach_published(side);
    channel_barrier(side);
    channel_barrier(side);
    const struct outcome unmapped = {MCAX_SYSTEM, "region's memory is not mapped"};
    char *data = buffer_new(side, PART, BLANK)->data;
    for (int i = 0; i < 2; i++) {
        mcax_remote_t *remote = i ? list : flat;
        expect_reads(side, remote, ODD_PART, unmapped);
        expect_outcome(unmapped, mcax_put(remote, ODD_PART * PART, data, 8, NULL));
        expect_outcome(unmapped, mcax_put(remote, PART / 2, data, PART, NULL));
        expect_outcome(unmapped, mcax_put_signal(remote, ODD_PART * PART, data, PART, 0, MCAX_ADD, 1, NULL));
        EXPECT_TEXT("smcuda:cma", mcax_remote_path(remote));
    }
}

static void unmap_after_registering(struct side *side)
{
    char *memory = map_parts(PARTS);
    publish_parts(side, memory, PARTS, false);
    publish_parts(side, memory, PARTS, true);
    channel_barrier(side);
    EXPECT(munmap(memory + ODD_PART * PART, PART) == 0);
    channel_barrier(side);
}

/* Returns a buffer of a part's size, whose second half is inaccessible. */
static char *map_broken_buffer(void)
{
    char *memory = map_parts(1);
    EXPECT(mprotect(memory + PART / 2, PART / 2, PROT_NONE) == 0);
    return memory;
}

static void use_broken_buffers(struct side *side)
{
    require_cma(side);
    const struct outcome unwritable = {MCAX_SYSTEM, "local buffer is read-only or inaccessible"};
    const struct outcome unreadable = {MCAX_SYSTEM, "local buffer cannot be read"};
    char *broken = map_broken_buffer();
    channel_barrier(side);
    mcax_remote_t *remote = attach_published(side);
    mcax_batch_t batch = {.remote = remote, .spans = &(mcax_span_t){.size = PART}, .span_count = 1};
    OK(mcax_register_ranges(side->mcax, &(mcax_range_t){broken, PART}, 1, 0, &batch.local));
    expect_outcome(unwritable, mcax_get(remote, 0, broken, PART, NULL));
    expect_outcome(unwritable, mcax_read(&batch, 1, NULL));
    expect_outcome(unreadable, mcax_put(remote, 0, broken, PART, NULL));
    expect_outcome(unreadable, mcax_write(&batch, 1, NULL));

    expect_outcome(unwritable, mcax_recv(side->mcax, side->peer, TAG, broken, PART, NULL, NULL));
    expect_outcome((struct outcome){MCAX_SYSTEM, "the sender cannot read its buffer"},
                   mcax_recv(side->mcax, side->peer, TAG, buffer_new(side, PART, BLANK)->data, PART, NULL, NULL));
    recv_pattern(side, TAG, PART, TARGET_SEED);
}

static void send_from_broken_buffer(struct side *side)
{
    channel_barrier(side);
    publish_new_region(side, PART, READ_WRITE);
    send_pattern(side, TAG, PART, TARGET_SEED);
    expect_outcome((struct outcome){MCAX_SYSTEM, "local buffer cannot be read"},
                   mcax_send(side->mcax, side->peer, TAG, map_broken_buffer(), PART, NULL));
    send_pattern(side, TAG, PART, TARGET_SEED);
}

/* Otherwise some of the bytes would go in plain packets from the start. */
#define ALWAYS_CMA .settings = {"btl_smcuda_prefer_ring=false", "btl_smcuda_direct_threshold=64k"}

const struct test_case fallback_cases[] = {
    {"unpinnable_region_moves", "A region of memfd_secret memory takes the path copy, and one warning says why.",
     access_secret_region, own_secret_region, .flags = 0},
    {"device_memory_moves", "So does a mapping that has no pages for the kernel to pin.", read_device_page,
     own_device_page, .settings = {"verbose=-1"}},
    {"guarded_put_counts_once", "A put into such memory is one operation in each side's report, whatever its packets.",
     put_into_secret_region, count_guarded_put, .settings = {"verbose=-1"}},
    {"unpinnable_local_buffer_moves", "A put or get may have such memory as its local buffer.", use_secret_buffer,
     help_with_secret_buffer, .flags = 0},
    {"unpinnable_messages_move", "A large message may have it on either side, and one warning says why.",
     receive_secret_messages, send_secret_messages, ALWAYS_CMA},
    {"fallback_spares_an_owner", "Memory that was unmapped after its registration gives errors on cma.",
     access_vanished_region, unmap_after_registering, ALWAYS_CMA},
    {"fallback_spares_a_caller", "An inaccessible buffer of a put, get, send or receive gives an error on cma.",
     use_broken_buffers, send_from_broken_buffer, ALWAYS_CMA},
    {0},
};
