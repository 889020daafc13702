/* Every kind of one-sided call on one part of a region, and the making of such regions. */
#include "kinds.h"

#include <sys/mman.h>

/* These go inline or in one packet, in a single system call of CMA, and in chunks or on tcp's stripes. */
static const size_t sizes[] = {8, 3000, PART - 4096};

enum call { BLOCK, VECTOR, STRIDES, SIGNAL, CALLS };

void expect_outcome(struct outcome outcome, mcax_status_t status)
{
    EXPECT_STATUS(outcome.status, status);
    EXPECT(status == MCAX_OK || strstr(mcax_last_error(), outcome.text));
}

/* The two halves of a list go in falling order, and the quarters of a batch in turns, so that none are merged. */
static mcax_status_t move(struct side *side, enum call call, bool is_put, mcax_remote_t *remote, uint64_t offset,
                          char *data, size_t size)
{
    const size_t half = size / 2, quarter = size / 4;
    const mcax_span_t halves[] = {{half, offset + half, half}, {0, offset, half}};
    const mcax_span_t quarters[] = {{quarter, offset + quarter, quarter}, {0, offset, quarter}};
    if (call == BLOCK)
        return is_put ? mcax_put(remote, offset, data, size, NULL) : mcax_get(remote, offset, data, size, NULL);
    if (call == VECTOR)
        return is_put ? mcax_putv(remote, data, halves, 2, NULL) : mcax_getv(remote, data, halves, 2, NULL);
    if (call == SIGNAL)
        return mcax_put_signal(remote, offset, data, size, 0, MCAX_ADD, 1, NULL);

    const mcax_stride_t stride = {.local = half, .remote = half, .count = 2};
    mcax_batch_t batch = {.remote = remote, .spans = quarters, .span_count = 2, .strides = &stride, .stride_count = 1};
    OK(mcax_register_ranges(side->mcax, &(mcax_range_t){data, size}, 1, 0, &batch.local));
    const mcax_status_t status = (is_put ? mcax_write : mcax_read)(&batch, 1, NULL);
    OK(mcax_deregister(batch.local, patience_ms()));
    return status;
}

void expect_reads(struct side *side, mcax_remote_t *remote, size_t part, struct outcome outcome)
{
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        for (enum call call = BLOCK; call < SIGNAL; call++) {
            set_failure_note("reading %zu bytes of part %zu with call %d", sizes[i], part, call);
            struct buffer *buffer = buffer_new(side, sizes[i], BLANK);
            expect_outcome(outcome, move(side, call, false, remote, part * PART, buffer->data, sizes[i]));
            EXPECT(outcome.status != MCAX_OK || has_pattern(buffer, TARGET_SEED));
            buffer_free(buffer);
        }
    }
}

static uint64_t count_signals(mcax_remote_t *remote)
{
    uint64_t count;
    OK(mcax_get(remote, 0, &count, sizeof count, NULL));
    return count;
}

static void expect_write(struct side *side, enum call call, mcax_remote_t *remote, size_t part, size_t size,
                         struct outcome outcome)
{
    struct buffer *buffer = buffer_new(side, size, INITIATOR_SEED);
    const uint64_t signals = count_signals(remote);
    expect_outcome(outcome, move(side, call, true, remote, part * PART, buffer->data, size));
    EXPECT_EQUAL(signals + (call == SIGNAL && outcome.status == MCAX_OK), count_signals(remote));
    if (outcome.status == MCAX_OK) {
        OK(mcax_get(remote, part * PART, memset(buffer->data, 0, size), size, NULL));
        EXPECT(has_pattern(buffer, INITIATOR_SEED));
        fill(buffer, TARGET_SEED);
        OK(mcax_put(remote, part * PART, buffer->data, size, NULL));
    }
    buffer_free(buffer);
}

void expect_writes(struct side *side, mcax_remote_t *remote, size_t part, struct outcome outcome)
{
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        for (enum call call = BLOCK; call < CALLS; call++) {
            set_failure_note("writing %zu bytes of part %zu with call %d", sizes[i], part, call);
            expect_write(side, call, remote, part, sizes[i], outcome);
        }
    }
    set_failure_note("changing a word of part %zu", part);
    expect_outcome(outcome, mcax_atomic(remote, part * PART, 8, MCAX_ADD, 0, NULL, NULL));
    expect_outcome(outcome, mcax_compare_swap(remote, part * PART, 4, 0, 0, NULL, NULL));
    expect_outcome(outcome, mcax_put_signal(remote, 0, NULL, 0, part * PART, MCAX_ADD, 0, NULL));
}

void skip_with_peer(struct side *side, const char *reason)
{
    if (side->pid)
        kill_peer(side);
    skip_case(reason);
}

char *map_parts(size_t count)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): only a hint */
    void *hint = (void *)((uintptr_t)&count / 2 / PART * PART);
    char *memory = mmap(hint, count * PART, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(memory != MAP_FAILED);
    return memory;
}

void fill_with_target_seed(const struct side *side, char *part)
{
    struct buffer *buffer = buffer_new(side, PART, TARGET_SEED);
    memcpy(part, buffer->data, PART);
    buffer_free(buffer);
}

void map_file_at(char *part, int file)
{
    EXPECT(mmap(part, PART, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == part);
}

mcax_region_t *publish_parts(struct side *side, char *memory, size_t count, bool is_list)
{
    if (!is_list)
        return publish_region(side, memory, count * PART, READ_WRITE);
    mcax_range_t ranges[8];
    mcax_region_t *region;
    EXPECT(count <= COUNT_OF(ranges));
    for (size_t i = 0; i < count; i++)
        ranges[i] = (mcax_range_t){memory + i * PART, PART};
    OK(mcax_register_ranges(side->mcax, ranges, count, READ_WRITE, &region));
    channel_send_text(side, mcax_region_key(region));
    return region;
}
