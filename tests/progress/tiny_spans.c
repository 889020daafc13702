/* Vectors of thousands of tiny spans on mapped memory, which the calling thread copies a slice at a time. */
#include "shared_steps.h"

#define REGION_SIZE (2 * MIB)
#define HUGE_SPAN (200 * KIB)
#define NO_HUGE_SPAN SIZE_MAX
enum { STRIDE = 16, MOST_SPANS = 100000, NEVER_SENT = 0x7f };

static mcax_span_t spans[MOST_SPANS];

/* Spans of 0 to 12 bytes, whose remote blocks are in the reverse order. A huge one lies past all others. */
static void make_spans(size_t count, size_t huge_index)
{
    for (size_t i = 0; i < count; i++)
        spans[i] = (mcax_span_t){i * STRIDE + 1, (count - 1 - i) * STRIDE + 3, i % 13};
    if (huge_index != NO_HUGE_SPAN)
        spans[huge_index] = (mcax_span_t){REGION_SIZE - HUGE_SPAN, REGION_SIZE - HUGE_SPAN - 5, HUGE_SPAN};
}

static mcax_remote_t *attach_mapped(struct side *side)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    EXPECT_TEXT("smcuda:mapped", mcax_remote_path(remote));
    return remote;
}

/* ---- The bytes ---- */

static void own_mapped_region(struct side *side)
{
    side->memory = &library_memory;
    publish_new_region(side, REGION_SIZE, READ_WRITE);
}

/* Compares all of the destination with a model of it. The call itself must have done the work. */
static void move_and_compare(struct side *side, mcax_remote_t *remote, bool is_put, size_t count)
{
    static char region[REGION_SIZE], model[REGION_SIZE];
    static uint64_t seed;
    struct buffer *local = buffer_new(side, REGION_SIZE, ++seed);
    OK(mcax_get(remote, 0, region, REGION_SIZE, NULL));
    memcpy(model, is_put ? region : local->data, REGION_SIZE);
    for (const mcax_span_t *span = spans; span < spans + count; span++) {
        if (is_put)
            memcpy(model + span->remote, local->data + span->local, span->size);
        else
            memcpy(model + span->local, region + span->remote, span->size);
    }

    const uint64_t by_transfers = counter_of(side, "btl_smcuda_mapped_bytes");
    OK((is_put ? mcax_putv(remote, local->data, spans, count, side->done)
               : mcax_getv(remote, local->data, spans, count, side->done)));
    OK(mcax_wait(side->done, 0));
    EXPECT_EQUAL(by_transfers, counter_of(side, "btl_smcuda_mapped_bytes"));

    OK(mcax_get(remote, 0, region, REGION_SIZE, NULL));
    EXPECT(memcmp(model, is_put ? region : local->data, REGION_SIZE) == 0);
    buffer_free(local);
}

/* A huge span is longer than a slice. */
static void move_tiny_spans(struct side *side)
{
    static const struct {
        size_t count, huge_index;
    } vectors[] = {{4224, NO_HUGE_SPAN}, {MOST_SPANS, NO_HUGE_SPAN}, {30000, 0}, {30000, 20000}, {30000, 29999}};
    mcax_remote_t *remote = attach_mapped(side);
    for (size_t i = 0; i < COUNT_OF(vectors); i++) {
        make_spans(vectors[i].count, vectors[i].huge_index);
        for (int is_put = 0; is_put <= 1; is_put++) {
            set_failure_note("vector %zu, %s", i, is_put ? "put" : "get");
            move_and_compare(side, remote, is_put, vectors[i].count);
        }
    }
    EXPECT_EQUAL(0, counter_of(side, "packet_bytes"));
}

/* A call with a completion must not keep its caller for long, so a long vector of wider spans is a transfer. */
static void post_long_vector(struct side *side)
{
    enum { SPAN = 256, COUNT = REGION_SIZE / SPAN };
    mcax_remote_t *remote = attach_mapped(side);
    struct buffer *local = buffer_new(side, REGION_SIZE, BLANK);
    for (size_t i = 0; i < COUNT; i++)
        spans[i] = (mcax_span_t){i * 37 % COUNT * SPAN, i * 37 % COUNT * SPAN, SPAN};
    OK(mcax_getv(remote, local->data, spans, COUNT, side->done));
    OK(await(side->done));
    EXPECT(has_pattern(local, TARGET_SEED));
    EXPECT_EQUAL(REGION_SIZE, counter_of(side, "btl_smcuda_mapped_bytes"));
}

/* ---- Revocation ---- */

enum { REVOCATIONS = 12 };

/* Once the region is revoked, the owner fills it with a value that no put writes and no get may see. */
static void revoke_during_vectors(struct side *side)
{
    static char expected[REGION_SIZE];
    memset(expected, NEVER_SENT, REGION_SIZE);
    side->memory = &library_memory;
    struct buffer *buffer = buffer_new(side, REGION_SIZE, BLANK);
    for (unsigned round = 0; round < rounds(REVOCATIONS); round++) {
        memset(buffer->data, 0, REGION_SIZE);
        mcax_region_t *region = publish_region(side, buffer->data, REGION_SIZE, READ_WRITE);
        channel_barrier(side);
        sleep_ms(1);
        OK(mcax_deregister(region, patience_ms()));
        memset(buffer->data, NEVER_SENT, REGION_SIZE);
        channel_barrier(side);
        EXPECT(memcmp(buffer->data, expected, REGION_SIZE) == 0);
    }
}

static void move_until_revoked(struct side *side)
{
    static char local[REGION_SIZE];
    make_spans(MOST_SPANS, NO_HUGE_SPAN);
    for (unsigned round = 0; round < rounds(REVOCATIONS); round++) {
        mcax_remote_t *remote = attach_mapped(side);
        channel_barrier(side);
        mcax_status_t status;
        mcax_completion_t *done = round % 4 < 2 ? NULL : side->done;
        do {
            status = round % 2 ? mcax_putv(remote, local, spans, MOST_SPANS, done)
                               : mcax_getv(remote, local, spans, MOST_SPANS, done);
            status = done ? final_status(status, done) : status;
        } while (status == MCAX_OK);
        EXPECT_STATUS(MCAX_REVOKED, status);
        EXPECT(!memchr(local, NEVER_SENT, REGION_SIZE));
        mcax_detach(remote);
        channel_barrier(side);
    }
}

const struct test_case tiny_span_cases[] = {
    {"tiny_spans_need_no_transfer", "Any number of tiny spans on mapped memory are copied exactly, with no transfer.",
     move_tiny_spans, own_mapped_region, FIRST_ONLY},
    {"long_vector_is_a_transfer", "A vector of more than 1 MiB is not copied by its call, unless its spans are tiny.",
     post_long_vector, own_mapped_region, FIRST_ONLY},
    {"revocation_stops_tiny_spans", "A vector of tiny spans moves no byte once its region has been revoked.",
     move_until_revoked, revoke_during_vectors, FIRST_ONLY | THREADED},
    {0},
};
