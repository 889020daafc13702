/* A region may have rights that its memory lacks. The peer then gets an error, and the owner lives on. */
#include "kinds.h"

#include <sys/mman.h>

enum { READ_ONLY = 1, INACCESSIBLE, HOLE, LAST, PARTS };

static char *map_restricted_parts(struct side *side)
{
    char *memory = map_parts(PARTS);
    fill_with_target_seed(side, memory + READ_ONLY * PART);
    fill_with_target_seed(side, memory + LAST * PART);
    EXPECT(mprotect(memory + READ_ONLY * PART, PART, PROT_READ) == 0);
    EXPECT(mprotect(memory + INACCESSIBLE * PART, PART, PROT_NONE) == 0);
    EXPECT(munmap(memory + HOLE * PART, PART) == 0);
    return memory;
}

static void own_restricted_parts(struct side *side)
{
    char *memory = map_restricted_parts(side);
    publish_parts(side, memory, PARTS, false);
    publish_parts(side, memory, PARTS, true);
    channel_barrier(side);
    EXPECT(mprotect(memory + INACCESSIBLE * PART, PART, PROT_READ | PROT_WRITE) == 0);
    fill_with_target_seed(side, memory + INACCESSIBLE * PART);
    channel_barrier(side);
}

/* A put that fails in its first packets is not confirmed by its last, and does not fail the one that runs beside it. */
static void expect_separate_fates(struct side *side, mcax_remote_t *remote, struct outcome refusal)
{
    const struct buffer *doomed = buffer_new(side, 2 * PART, TARGET_SEED);
    const mcax_span_t spans[] = {{0, READ_ONLY * PART, PART / 2}, {0, LAST * PART, PART}};
    set_failure_note("two puts at once");
    const mcax_status_t started = mcax_putv(remote, doomed->data, spans, COUNT_OF(spans), side->done);
    OK(mcax_put(remote, 8, doomed->data, PART - 8, NULL));
    expect_outcome(refusal, final_status(started, side->done));
}

static void access_restricted_parts(struct side *side)
{
    const bool is_told = this_case->variant != SANDBOXED;
    const struct outcome unwritable = {MCAX_SYSTEM, "region's memory is read-only"};
    const struct outcome unreadable = {MCAX_SYSTEM, is_told ? "PROT_READ" : "inaccessible"};
    const struct outcome unmapped = {MCAX_SYSTEM, "region's memory is not mapped"};
    mcax_remote_t *remotes[2];
    for (size_t i = 0; i < COUNT_OF(remotes); i++) {
        mcax_remote_t *remote = remotes[i] = attach_on_any_path(side);
        expect_writes(side, remote, READ_ONLY, unwritable);
        expect_reads(side, remote, READ_ONLY, MOVES);
        expect_writes(side, remote, INACCESSIBLE, unwritable);
        expect_reads(side, remote, INACCESSIBLE, unreadable);
        expect_writes(side, remote, HOLE, unmapped);
        expect_reads(side, remote, HOLE, unmapped);
        expect_separate_fates(side, remote, unwritable);
        expect_writes(side, remote, LAST, MOVES);
    }
    channel_barrier(side);
    channel_barrier(side);
    expect_reads(side, remotes[0], INACCESSIBLE, MOVES);
}

static void access_on_kernel(struct side *side)
{
    connect_on_kernel(side);
    access_restricted_parts(side);
}

static void own_on_kernel(struct side *side)
{
    connect_on_kernel(side);
    own_restricted_parts(side);
}

/* ---- A signal whose first bytes fault in packets, and which is aborted while the rest go through a mapping ---- */

#define MAPPED_SIZE (64 * MIB)
enum { OPERATIONS_UNTIL_AN_ID_RECURS = 1 << 10 };

static void own_read_only_and_mapped(struct side *side)
{
    char *memory = map_parts(2);
    void *block;
    EXPECT(mprotect(memory + PART, PART, PROT_READ) == 0);
    OK(mcax_alloc(side->mcax, MAPPED_SIZE, &block));
    const mcax_range_t ranges[] = {{memory, KIB}, {memory + PART, KIB}, {block, MAPPED_SIZE}};
    mcax_region_t *region;
    OK(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), READ_WRITE, &region));
    channel_send_text(side, mcax_region_key(region));
}

static void abort_faulted_signal(struct side *side)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    const char *data = map_parts(MAPPED_SIZE / PART);
    OK(mcax_put_signal(remote, KIB, data, MAPPED_SIZE, 0, MCAX_ADD, 1, side->done));
    mcax_abort(side->done);
    EXPECT_EITHER(MCAX_CANCELLED, MCAX_SYSTEM, await(side->done));
    for (int i = 0; i < OPERATIONS_UNTIL_AN_ID_RECURS; i++)
        OK(mcax_put_signal(remote, 0, NULL, 0, 0, MCAX_ADD, 1, NULL));
}

/* FIRST_ONLY would take cma, on which the kernel finds most faults whether or not the owner has foreseen them. */
#define IN_PACKETS .settings = {"btl_smcuda_use_cma=false"}

const struct test_case rights_cases[] = {
    {"missing_rights_are_errors", "Read-only, inaccessible and unmapped parts of a region give errors to every call.",
     access_restricted_parts, own_restricted_parts, .flags = SELF, .settings = {"warn_unpinnable=false"}},
    {"missing_rights_before_linux_6_11", "The same without PROCMAP_QUERY.", access_on_kernel, own_on_kernel,
     BARE | FIRST_ONLY, BEFORE_6_11, IN_PACKETS},
    {"missing_rights_in_a_sandbox", "The same where the kernel offers only /proc/self/maps and futexes.",
     access_on_kernel, own_on_kernel, BARE | FIRST_ONLY, SANDBOXED, IN_PACKETS},
    {"aborted_signal_leaves_no_fault", "An aborted signal's fault does not fail the operation that inherits its id.",
     abort_faulted_signal, own_read_only_and_mapped, FIRST_ONLY, IN_PACKETS},
    {0},
};
