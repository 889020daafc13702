/* Bad arguments. Each must fail with the right status and an error message, and must move no byte. */
#include "../harness.h"

#include <stdio.h>

#define INVALID(call) EXPECT_ERROR(side, MCAX_INVALID, call)
#define DENIED(call) EXPECT_ERROR(side, MCAX_DENIED, call)

enum { TAG = 1, REGION_SIZE = 200000 };

static void pass_null_objects(struct side *side)
{
    mcax_completion_t *done;
    mcax_message_t message;
    mcax_region_t *region;
    mcax_remote_t *remote;
    mcax_peer_t peer;
    mcax_span_t span = {0, 0, 1};
    const char *text;
    uint64_t word = 0;
    void *memory;
    int fd;

    INVALID(mcax_get_param(NULL, "btl", &text));
    INVALID(mcax_get_counter(NULL, "any", &word));
    INVALID(mcax_completion_create(NULL, &done));
    INVALID(mcax_wait(NULL, 0));
    INVALID(mcax_cancel(NULL));
    INVALID(mcax_connect(NULL, side->address, &peer, NULL));
    INVALID(mcax_disconnect(NULL, side->peer));
    INVALID(mcax_on_peer_lost(NULL, NULL, NULL));
    INVALID(mcax_send(NULL, side->peer, TAG, &word, 8, NULL));
    INVALID(mcax_recv(NULL, side->peer, TAG, &word, 8, NULL, NULL));
    INVALID(mcax_probe(NULL, side->peer, TAG, &message, 0));
    INVALID(mcax_notify(NULL, side->peer, TAG, &word, 8, NULL));
    INVALID(mcax_on_message(NULL, TAG, NULL, NULL));
    INVALID(mcax_progress(NULL, 0));
    INVALID(mcax_arm(NULL, &fd));
    INVALID(mcax_alloc(NULL, 8, &memory));
    INVALID(mcax_free(NULL, &word));
    INVALID(mcax_register(NULL, &word, 8, MCAX_READ, &region));
    INVALID(mcax_deregister(NULL, 0));
    INVALID(mcax_attach(NULL, "key", &remote, NULL));
    INVALID(mcax_put(NULL, 0, &word, 8, NULL));
    INVALID(mcax_get(NULL, 0, &word, 8, NULL));
    INVALID(mcax_putv(NULL, &word, &span, 1, NULL));
    INVALID(mcax_getv(NULL, &word, &span, 1, NULL));
    INVALID(mcax_atomic(NULL, 0, 8, MCAX_ADD, 1, NULL, NULL));
    INVALID(mcax_compare_swap(NULL, 0, 8, 0, 1, NULL, NULL));

    EXPECT(!mcax_address(NULL) && !mcax_peer_transport(NULL, side->peer));
    EXPECT(!mcax_component_info(NULL, 0) && !mcax_param_info(NULL, 0));
    EXPECT(!mcax_counter_info(NULL, 0) && !mcax_param_file(NULL, 0));
    EXPECT(!mcax_region_key(NULL) && !mcax_remote_path(NULL));
    EXPECT(mcax_remote_owner(NULL) == MCAX_ANY_PEER && mcax_remote_size(NULL) == 0);

    OK(mcax_close(NULL, 0));
    OK(mcax_completion_destroy(NULL));
    OK(mcax_free(side->mcax, NULL));
    mcax_detach(NULL);
}

/*
 * The peer of most cases here. It registers a region with the access rights in the variant (by default, both), and
 * checks afterwards that no byte of it changed and that no message arrived.
 */
static void own_untouched_region(struct side *side)
{
    struct published_region published =
        publish_new_region(side, REGION_SIZE, this_case->variant ? this_case->variant : READ_WRITE);
    channel_barrier(side);
    EXPECT(nothing_arrives(side, TAG));
    OK(mcax_deregister(published.region, patience_ms()));
    EXPECT(has_pattern(published.buffer, TARGET_SEED));
}

static void pass_null_pointers(struct side *side)
{
    mcax_t *mcax = side->mcax;
    mcax_remote_t *remote = attach_published(side), *other;
    mcax_region_t *region;
    mcax_peer_t peer;
    mcax_span_t span = {0, 0, 1};
    const char *text;
    uint64_t word = 0;

    INVALID(mcax_open(NULL, NULL));
    INVALID(mcax_get_param(mcax, NULL, &text));
    INVALID(mcax_get_param(mcax, "btl", NULL));
    INVALID(mcax_get_counter(mcax, NULL, &word));
    INVALID(mcax_get_counter(mcax, mcax_counter_info(mcax, 0)->name, NULL));
    INVALID(mcax_completion_create(mcax, NULL));
    INVALID(mcax_connect(mcax, NULL, &peer, NULL));
    INVALID(mcax_connect(mcax, side->address, NULL, NULL));
    INVALID(mcax_send(mcax, side->peer, TAG, NULL, 8, NULL));
    INVALID(mcax_recv(mcax, side->peer, TAG, NULL, 8, NULL, NULL));
    INVALID(mcax_notify(mcax, side->peer, TAG, NULL, 8, NULL));
    INVALID(mcax_arm(mcax, NULL));
    INVALID(mcax_alloc(mcax, 8, NULL));
    INVALID(mcax_register(mcax, NULL, 8, MCAX_READ, &region));
    INVALID(mcax_register(mcax, &word, 8, MCAX_READ, NULL));
    INVALID(mcax_attach(mcax, NULL, &other, NULL));
    OK(mcax_register(mcax, &word, 8, MCAX_READ, &region));
    INVALID(mcax_attach(mcax, mcax_region_key(region), NULL, NULL));
    OK(mcax_deregister(region, patience_ms()));
    INVALID(mcax_put(remote, 0, NULL, 8, NULL));
    INVALID(mcax_get(remote, 0, NULL, 8, NULL));
    INVALID(mcax_putv(remote, &word, NULL, 1, NULL));
    INVALID(mcax_getv(remote, &word, NULL, 1, NULL));
    INVALID(mcax_putv(remote, NULL, &span, 1, NULL));
    INVALID(mcax_getv(remote, NULL, &span, 1, NULL));
    channel_barrier(side);
}

static void pass_bad_values(struct side *side)
{
    mcax_t *mcax = side->mcax;
    mcax_remote_t *remote = attach_published(side);
    mcax_peer_t unknown_peer = side->peer + 1000000;
    mcax_message_t message;
    mcax_region_t *region;
    uint64_t word = 0;

    INVALID(mcax_send(mcax, side->peer, UINT64_MAX, &word, 8, NULL));
    INVALID(mcax_recv(mcax, side->peer, UINT64_MAX, &word, 8, NULL, NULL));
    INVALID(mcax_probe(mcax, side->peer, UINT64_MAX, &message, 0));
    INVALID(mcax_notify(mcax, side->peer, UINT64_MAX, &word, 8, NULL));
    INVALID(mcax_on_message(mcax, UINT64_MAX, NULL, NULL));

    INVALID(mcax_send(mcax, MCAX_ANY_PEER, TAG, &word, 8, NULL));
    INVALID(mcax_notify(mcax, MCAX_ANY_PEER, TAG, &word, 8, NULL));
    INVALID(mcax_disconnect(mcax, MCAX_ANY_PEER));
    INVALID(mcax_send(mcax, unknown_peer, TAG, &word, 8, NULL));
    INVALID(mcax_recv(mcax, unknown_peer, TAG, &word, 8, NULL, NULL));
    INVALID(mcax_probe(mcax, unknown_peer, TAG, &message, 0));
    INVALID(mcax_disconnect(mcax, unknown_peer));
    EXPECT(!mcax_peer_transport(mcax, unknown_peer) && !mcax_peer_transport(mcax, MCAX_ANY_PEER));

    INVALID(mcax_register(mcax, &word, 8, MCAX_READ | 4, &region));
    INVALID(mcax_register(mcax, &word, 8, 0, &region));
    EXPECT(strstr(mcax_last_error(), "mcax_register_ranges takes 0"));
    INVALID(mcax_register(mcax, &word, SIZE_MAX, MCAX_READ, &region));
    INVALID(mcax_free(mcax, &word));
    char *memory = library_memory.allocate(mcax, 2 * MIB);
    INVALID(mcax_free(mcax, memory + MIB));
    OK(mcax_free(mcax, memory));
    INVALID(mcax_free(mcax, memory));

    struct side other = *side;
    open_context(&other, NULL);
    INVALID(mcax_send(mcax, side->peer, TAG, &word, 8, other.done));
    INVALID(mcax_put(remote, 0, &word, 8, other.done));
    close_context(&other);
    channel_barrier(side);
}

static void access_out_of_range(struct side *side)
{
    static const struct {
        uint64_t offset, size;
    } ranges[] = {
        {REGION_SIZE, 1},       {REGION_SIZE - 1, 2}, {0, REGION_SIZE + 1}, {1, REGION_SIZE},
        {(uint64_t)1 << 32, 1}, {UINT64_MAX, 1},      {UINT64_MAX - 7, 16}, {(uint64_t)1 << 63, 1},
    };
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_new(side, REGION_SIZE + 1, BLANK);
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        set_failure_note("range %zu", i);
        DENIED(mcax_put(remote, ranges[i].offset, local->data, ranges[i].size, NULL));
        DENIED(mcax_get(remote, ranges[i].offset, local->data, ranges[i].size, NULL));
        DENIED(final_status(mcax_put(remote, ranges[i].offset, local->data, ranges[i].size, side->done), side->done));

        /* The bad span comes last, after more good spans than any transport takes in one batch. */
        static mcax_span_t spans[3000];
        for (uint64_t j = 0; j < COUNT_OF(spans); j++)
            spans[j] = (mcax_span_t){j * 60, j * 64, 50};
        spans[COUNT_OF(spans) - 1] = (mcax_span_t){0, ranges[i].offset, ranges[i].size};
        DENIED(mcax_putv(remote, local->data, spans, COUNT_OF(spans), NULL));
        DENIED(mcax_getv(remote, local->data, spans, COUNT_OF(spans), NULL));
    }

    /* The sums here overflow, which is MCAX_INVALID. The first two also end outside the region. */
    set_failure_note("sizes that wrap around");
    EXPECT_EITHER(MCAX_DENIED, MCAX_INVALID, mcax_put(remote, 8, local->data, SIZE_MAX - 3, NULL));
    EXPECT_EITHER(MCAX_DENIED, MCAX_INVALID, mcax_get(remote, 8, local->data, SIZE_MAX - 3, NULL));
    mcax_span_t wrapping[] = {{0, 0, 8}, {UINT64_MAX - 3, 8, 8}};
    INVALID(mcax_putv(remote, local->data, wrapping, COUNT_OF(wrapping), NULL));
    INVALID(mcax_getv(remote, local->data, wrapping, COUNT_OF(wrapping), NULL));

    DENIED(mcax_atomic(remote, REGION_SIZE, 4, MCAX_ADD, 1, NULL, NULL));
    DENIED(mcax_compare_swap(remote, UINT64_MAX - 7, 8, 0, 1, NULL, NULL));
    EXPECT(has_pattern(local, BLANK));
    OK(mcax_get(remote, REGION_SIZE - 1, local->data, 1, NULL));
    channel_barrier(side);
}

static void expect_atomics_denied(struct side *side, mcax_remote_t *remote)
{
    uint64_t old = 7;
    DENIED(mcax_atomic(remote, 0, 8, MCAX_ADD, 1, &old, NULL));
    DENIED(mcax_compare_swap(remote, 0, 4, 0, 1, &old, NULL));
    EXPECT_EQUAL(7, old);
}

static void write_to_read_only(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_new(side, REGION_SIZE, INITIATOR_SEED);
    DENIED(mcax_put(remote, 0, local->data, SMALL, NULL));
    DENIED(mcax_put(remote, 0, local->data, REGION_SIZE, NULL));
    DENIED(mcax_putv(remote, local->data, &(mcax_span_t){0, 0, REGION_SIZE}, 1, NULL));
    expect_atomics_denied(side, remote);
    OK(mcax_get(remote, 0, local->data, REGION_SIZE, NULL));
    EXPECT(has_pattern(local, TARGET_SEED));
    channel_barrier(side);
}

static void read_from_write_only(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_new(side, REGION_SIZE, BLANK);
    DENIED(mcax_get(remote, 0, local->data, SMALL, NULL));
    DENIED(mcax_get(remote, 0, local->data, REGION_SIZE, NULL));
    DENIED(mcax_getv(remote, local->data, &(mcax_span_t){0, 0, REGION_SIZE}, 1, NULL));
    expect_atomics_denied(side, remote);
    EXPECT(has_pattern(local, BLANK));
    fill(local, TARGET_SEED);
    OK(mcax_put(remote, 0, local->data, REGION_SIZE, NULL));
    channel_barrier(side);
}

static void misuse_atomics(struct side *side)
{
    static const struct {
        uint64_t offset;
        size_t width;
    } words[] = {{1, 4}, {2, 4}, {4, 8}, {7, 8}, {0, 0}, {0, 1}, {0, 2}, {0, 3}, {0, 16}};
    mcax_remote_t *remote = attach_published(side);
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        set_failure_note("word %zu", i);
        INVALID(mcax_atomic(remote, words[i].offset, words[i].width, MCAX_ADD, 1, NULL, NULL));
        INVALID(mcax_compare_swap(remote, words[i].offset, words[i].width, 0, 1, NULL, NULL));
    }
    INVALID(mcax_atomic(remote, 0, 8, (mcax_atomic_op_t)(MCAX_SWAP + 1), 1, NULL, NULL));
    INVALID(mcax_atomic(remote, 0, 8, (mcax_atomic_op_t)-1, 1, NULL, NULL));
    channel_barrier(side);
}

/* Passes `text` to mcax_connect as an address, or to mcax_attach as a key. */
typedef mcax_status_t use_fn(struct side *side, const char *text);

static mcax_status_t use_address(struct side *side, const char *text)
{
    return mcax_connect(side->mcax, text, &side->peer, NULL);
}

static mcax_status_t use_key(struct side *side, const char *text)
{
    mcax_remote_t *remote;
    return mcax_attach(side->mcax, text, &remote, NULL);
}

/* Replaces `removed` characters at `position` with `inserted` ('\0' for nothing), and expects MCAX_INVALID. */
static void expect_edit_is_invalid(struct side *side, use_fn *use, const char *text, int position, size_t removed,
                                   char inserted)
{
    char damaged[MAX_TEXT + 1];
    snprintf(damaged, sizeof damaged, "%.*s%.1s%s", position, text, &inserted, text + position + removed);
    set_failure_note("position %d, %zu removed, character %d inserted", position, removed, inserted);
    if (strcmp(damaged, text) != 0)
        INVALID(use(side, damaged));
}

/* Changes, deletes and inserts a character at every position of a valid address or key, and truncates it there. */
static void try_every_edit(struct side *side, use_fn *use, const char *text)
{
    int length = (int)strlen(text);
    for (int i = 0; i < length; i++) {
        unsigned char original = (unsigned char)text[i];
        const char others[] = {
            '0', 'A', 'f', '%', (char)(original ^ 1), (char)(original ^ 0x20), (char)(original | 0x80)};
        for (size_t j = 0; j < COUNT_OF(others); j++)
            expect_edit_is_invalid(side, use, text, i, 1, others[j]);
        expect_edit_is_invalid(side, use, text, i, 1, '\0');
        expect_edit_is_invalid(side, use, text, i, (size_t)(length - i), '\0');
        expect_edit_is_invalid(side, use, text, i, 0, text[i]);
        if (i > 0)
            expect_edit_is_invalid(side, use, text, i, 0, ' ');
    }
    for (int last = '!'; last <= '~'; last++) { /* the last character may have bits that decoding ignores */
        expect_edit_is_invalid(side, use, text, length - 1, 1, (char)last);
        expect_edit_is_invalid(side, use, text, length, 0, (char)last);
    }

    set_failure_note("very long text, and white space");
    static char other[100000];
    for (size_t i = 0; i < sizeof other - 1; i++)
        other[i] = text[i % (size_t)length];
    INVALID(use(side, other));
    INVALID(use(side, " \n"));
    snprintf(other, sizeof other, " \t\n%s \r\n", text);
    OK(use(side, other));
}

static void damage_address_and_key(struct side *side)
{
    char key[MAX_TEXT];
    channel_recv_text(side, key);
    INVALID(use_address(side, key));
    INVALID(use_key(side, side->address));
    try_every_edit(side, use_address, side->address);
    try_every_edit(side, use_key, key);
    channel_barrier(side);
}

const struct test_case argument_cases[] = {
    {"null_object_is_invalid", "A NULL object gives MCAX_INVALID, except where mcax.h says that NULL is accepted.",
     pass_null_objects, stand_by, ONCE_PER_BTL},
    {"null_pointer_is_invalid", "A NULL input or output is MCAX_INVALID.", pass_null_pointers, own_untouched_region,
     SELF},
    {"bad_value_is_invalid",
     "The reserved tag, an unknown peer, unknown rights or another context's object gives MCAX_INVALID.",
     pass_bad_values, own_untouched_region, SELF},
    {"span_out_of_range_is_denied", "One span outside the region fails the call before any byte moves.",
     access_out_of_range, own_untouched_region, SELF},
    {"read_only_region_denies_writes", "A region without MCAX_WRITE denies puts and atomics.", write_to_read_only,
     own_untouched_region, SELF, MCAX_READ},
    {"write_only_region_denies_reads", "A region without MCAX_READ denies gets and atomics.", read_from_write_only,
     own_untouched_region, SELF, MCAX_WRITE},
    {"misaligned_atomic_is_invalid", "An atomic needs a known operation and an aligned word of 4 or 8 bytes.",
     misuse_atomics, own_untouched_region, SELF},
    {"damaged_address_or_key_is_invalid",
     "White space around an address or key is ignored; any other change is MCAX_INVALID.", damage_address_and_key,
     own_untouched_region, SELF | ONCE_PER_BTL | UNCONNECTED},
    {0},
};
