/*
 * mcax_alloc, registering regions, their keys, and attaching them as remotes. Bad arguments are tested in argument.c.
 */
#include "../harness.h"

#include <stdio.h>

enum { PAGE = 4096, MEDIUM = 100000 };

/* ---- mcax_alloc and mcax_free ---- */

static bool is_zeroed(const char *memory, size_t size)
{
    return memory[0] == 0 && memcmp(memory, memory + 1, size - 1) == 0;
}

/* Dirties each block and later frees it, so that a block that reuses its memory would show the old bytes. */
static void allocate_and_dirty(struct side *side)
{
    static const size_t sizes[] = {1, PAGE - 1, PAGE, PAGE + 1, MEDIUM, 2 * MIB, 2 * MIB + 1};
    char *blocks[COUNT_OF(sizes)] = {0};
    for (size_t step = 0; step < 4 * COUNT_OF(sizes); step++) {
        size_t slot = step % COUNT_OF(sizes), size = sizes[(step + step / COUNT_OF(sizes)) % COUNT_OF(sizes)];
        set_failure_note("step %zu, of %zu bytes", step, size);
        OK(mcax_free(side->mcax, blocks[slot]));
        blocks[slot] = library_memory.allocate(side->mcax, size);
        EXPECT(is_zeroed(blocks[slot], size));
        memset(blocks[slot], 0xff, size);
        for (size_t other = 0; other < COUNT_OF(blocks); other++)
            EXPECT(!blocks[other] || blocks[other][0] != 0);
    }
}

static void allocate_too_much(struct side *side)
{
    static const size_t sizes[] = {SIZE_MAX, SIZE_MAX - PAGE, SIZE_MAX / 2, SIZE_MAX / 16};
    void *memory;
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_alloc(side->mcax, sizes[i], &memory));
    EXPECT(is_zeroed(library_memory.allocate(side->mcax, PAGE), PAGE));
}

static void free_while_covered(struct side *side)
{
    static const struct {
        size_t offset, size;
    } covers[] = {{0, MEDIUM}, {0, 1}, {MEDIUM / 2, 1}, {MEDIUM - 1, 1}};
    for (size_t i = 0; i < COUNT_OF(covers); i++) {
        set_failure_note("cover %zu", i);
        char *before = library_memory.allocate(side->mcax, MEDIUM);
        char *covered = library_memory.allocate(side->mcax, MEDIUM);
        char *after = library_memory.allocate(side->mcax, MEDIUM);
        mcax_region_t *regions[2];
        for (size_t j = 0; j < COUNT_OF(regions); j++)
            OK(mcax_register(side->mcax, covered + covers[i].offset, covers[i].size, MCAX_READ, &regions[j]));
        covered[0] = 1;
        OK(mcax_free(side->mcax, before));
        OK(mcax_free(side->mcax, after));
        for (size_t j = 0; j < COUNT_OF(regions); j++) {
            EXPECT_ERROR(side, MCAX_BUSY, mcax_free(side->mcax, covered));
            EXPECT_EQUAL(1, covered[0]);
            OK(mcax_deregister(regions[j], 0));
        }
        OK(mcax_free(side->mcax, covered));
    }
}

/* Whether this process has a shared mapping of `size` bytes, allowing for guard bytes and rounding up. */
static bool has_mapping(size_t size)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    EXPECT(maps);
    bool is_found = false;
    for (char line[2 * PAGE], *dash; fgets(line, sizeof line, maps);) {
        uint64_t start = strtoull(line, &dash, 16), length = strtoull(dash + 1, &dash, 16) - start;
        is_found |= dash[4] == 's' && length >= size && length <= size + 64 * KIB;
    }
    fclose(maps);
    return is_found;
}

static void expect_mapping_to_vanish(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    EXPECT(!has_mapping(LARGE));
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    EXPECT_EQUAL(strstr(mcax_remote_path(remote), ":mapped") != NULL, has_mapping(LARGE));
    channel_barrier(side);
    EXPECT_SOON(!has_mapping(LARGE));
    mcax_detach(remote);
}

static void free_what_peer_maps(struct side *side)
{
    side->memory = &library_memory;
    struct published_region published = publish_new_region(side, LARGE, MCAX_READ);
    channel_barrier(side);
    OK(mcax_deregister(published.region, patience_ms()));
    buffer_free(published.buffer);
}

/* ---- Keys ---- */

static void attach_without_connecting(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    EXPECT(is_one_word(key));
    OK(mcax_attach(side->mcax, key, &remote, side->done));
    memset(key, '?', sizeof key);
    OK(await(side->done));

    EXPECT_EQUAL(LARGE, mcax_remote_size(remote));
    EXPECT_TEXT(expected_path(side), mcax_remote_path(remote));
    EXPECT_TEXT(this_configuration->transport, mcax_peer_transport(side->mcax, mcax_remote_owner(remote)));
    OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
    EXPECT_EQUAL(side->peer, mcax_remote_owner(remote));
    read_and_write(side, remote);
}

/* Each damaged key has a valid length and only valid characters, so only a checksum can reject it. */
static void attach_scrambled_keys(struct side *side)
{
    char key[MAX_TEXT], other[MAX_TEXT], damaged[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    channel_recv_text(side, other);
    EXPECT(strcmp(key, other) != 0);
    for (int i = 1; key[i] && other[i]; i++) {
        set_failure_note("neighbours swapped at %d", i);
        memcpy(damaged, key, sizeof key);
        damaged[i - 1] = key[i];
        damaged[i] = key[i - 1];
        if (strcmp(damaged, key) != 0)
            EXPECT_ERROR(side, MCAX_INVALID, mcax_attach(side->mcax, damaged, &remote, NULL));

        set_failure_note("two keys spliced at %d", i);
        snprintf(damaged, sizeof damaged, "%.*s%s", i, key, other + i);
        if (strcmp(damaged, key) != 0 && strcmp(damaged, other) != 0)
            EXPECT_ERROR(side, MCAX_INVALID, mcax_attach(side->mcax, damaged, &remote, NULL));
    }
    EXPECT(!remote);
}

static void own_two_regions(struct side *side)
{
    publish_region(side, publish_new_region(side, SMALL, READ_WRITE).buffer->data, SMALL, READ_WRITE);
}

/* ---- Regions ---- */

/* Attaches the next key without checking the path, which for stack or constant memory is not the configuration's. */
static mcax_remote_t *attach_of_size(struct side *side, size_t size)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    EXPECT_EQUAL(size, mcax_remote_size(remote));
    return remote;
}

static const char constant[] = "This lies in a page that nobody can write.";

static void use_unusual_regions(struct side *side)
{
    char text[sizeof constant] = "";
    mcax_remote_t *empty = attach_of_size(side, 0);
    OK(mcax_get(empty, 0, text, 0, NULL));
    EXPECT_ERROR(side, MCAX_DENIED, mcax_put(empty, 0, text, 1, NULL));
    OK(mcax_get(attach_of_size(side, sizeof text), 0, text, sizeof text, NULL));
    OK(mcax_put(attach_of_size(side, sizeof text), 0, text, sizeof text, NULL));
    channel_barrier(side);
}

static void own_unusual_regions(struct side *side)
{
    char on_stack[sizeof constant] = "";
    mcax_region_t *empty = publish_region(side, on_stack, 0, READ_WRITE);
    publish_region(side, (void *)constant, sizeof constant, MCAX_READ);
    mcax_region_t *destination = publish_region(side, on_stack, sizeof on_stack, MCAX_WRITE);
    channel_barrier(side);
    OK(mcax_deregister(empty, patience_ms()));
    OK(mcax_deregister(destination, patience_ms()));
    EXPECT_TEXT(constant, on_stack);
}

enum { INNER_OFFSET = PAGE + 3, INNER_SIZE = MEDIUM / 2 };

static void use_overlapping_regions(struct side *side)
{
    mcax_remote_t *outer = attach_published(side), *inner = attach_published(side),
                  *inner_read_only = attach_published(side);
    struct buffer *local = buffer_new(side, MEDIUM, INITIATOR_SEED);
    OK(mcax_put(inner, 0, local->data + INNER_OFFSET, INNER_SIZE, NULL));
    EXPECT_STATUS(MCAX_DENIED, mcax_put(inner, INNER_SIZE, local->data, 1, NULL));
    EXPECT_STATUS(MCAX_DENIED, mcax_put(outer, INNER_OFFSET, local->data, 1, NULL));
    channel_barrier(side);
    channel_barrier(side);

    EXPECT_STATUS(MCAX_REVOKED, mcax_put(inner, 0, local->data, INNER_SIZE, NULL));
    fill(local, BLANK);
    OK(mcax_get(inner_read_only, 0, local->data, INNER_SIZE, NULL));
    EXPECT(part_has_pattern(local, 0, INNER_SIZE, INITIATOR_SEED, INNER_OFFSET));
    OK(mcax_get(outer, 0, local->data, MEDIUM, NULL));
    EXPECT(part_has_pattern(local, 0, INNER_OFFSET, TARGET_SEED, 0));
    EXPECT(part_has_pattern(local, INNER_OFFSET, INNER_SIZE, INITIATOR_SEED, INNER_OFFSET));
}

/* Registers a read-only buffer, then one part of it twice: write-only, which it later revokes, and read-only. */
static void own_overlapping_regions(struct side *side)
{
    char *inner_memory = publish_new_region(side, MEDIUM, MCAX_READ).buffer->data + INNER_OFFSET;
    mcax_region_t *inner = publish_region(side, inner_memory, INNER_SIZE, MCAX_WRITE);
    publish_region(side, inner_memory, INNER_SIZE, MCAX_READ);
    channel_barrier(side);
    OK(mcax_deregister(inner, patience_ms()));
    channel_barrier(side);
}

enum { REQUESTS = 1000, REQUEST_SIZE = 301 };

static void get_every_request(struct side *side)
{
    static mcax_remote_t *remotes[REQUESTS];
    struct buffer *local = buffer_new(side, REQUESTS * REQUEST_SIZE, BLANK);
    for (size_t i = 0; i < REQUESTS; i++) {
        char key[MAX_TEXT];
        channel_recv_text(side, key);
        OK(mcax_attach(side->mcax, key, &remotes[i], side->done));
    }
    OK(await(side->done));
    for (size_t i = 0; i < REQUESTS; i++)
        OK(mcax_get(remotes[i], 0, local->data + i * REQUEST_SIZE, REQUEST_SIZE, side->done));
    OK(await(side->done));
    EXPECT(has_pattern(local, TARGET_SEED));
    channel_barrier(side);
    for (size_t i = 0; i < REQUESTS; i += 2) /* these detaches race with the revocations */
        mcax_detach(remotes[i]);
}

static void register_every_request(struct side *side)
{
    static mcax_region_t *regions[REQUESTS];
    struct buffer *pool = buffer_new(side, REQUESTS * REQUEST_SIZE, TARGET_SEED);
    for (size_t i = 0; i < REQUESTS; i++)
        regions[i] = publish_region(side, pool->data + i * REQUEST_SIZE, REQUEST_SIZE, MCAX_READ);
    channel_barrier(side);
    for (size_t i = 0; i < REQUESTS; i++)
        OK(mcax_deregister(regions[i], patience_ms()));
    buffer_free(pool);
}

/* ---- Remotes ---- */

static void attach_repeatedly(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *first = NULL, *second = NULL;
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &first, NULL));
    OK(mcax_attach(side->mcax, key, &second, NULL));
    mcax_detach(first);
    read_and_write(side, second);
    mcax_detach(second);
    OK(mcax_attach(side->mcax, key, &first, NULL));
    read_and_write(side, first);
}

static void detach_at_once(struct side *side)
{
    struct buffer *source = buffer_new(side, LARGE, INITIATOR_SEED), *destination = buffer_new(side, LARGE, BLANK);
    mcax_remote_t *written = attach_published(side), *read = attach_published(side);
    for (size_t i = 0, offset = 0, size; offset < LARGE; i++, offset += size) {
        size = i < 26 ? mixed_size(i) : LARGE - offset;
        OK(mcax_put(written, offset, source->data + offset, size, side->done));
        OK(mcax_get(read, offset, destination->data + offset, size, side->done));
    }
    mcax_detach(written);
    mcax_detach(read);
    OK(await(side->done));
    EXPECT(has_pattern(destination, TARGET_SEED));
    channel_barrier(side);
}

static void own_destination_and_source(struct side *side)
{
    struct published_region destination = publish_new_region(side, LARGE, MCAX_WRITE),
                            source = publish_new_region(side, LARGE, MCAX_READ);
    channel_barrier(side);
    EXPECT(has_pattern(destination.buffer, INITIATOR_SEED));
    OK(mcax_deregister(destination.region, patience_ms()));
    OK(mcax_deregister(source.region, patience_ms()));
}

/* ---- New memory at an old address ---- */

static void follow_new_keys(struct side *side)
{
    char key[MAX_TEXT], old_key[MAX_TEXT];
    mcax_remote_t *old = NULL, *remote = NULL, *refused = NULL;
    struct buffer *local = buffer_new(side, MEDIUM, BLANK);
    for (unsigned round = 0; round < rounds(20); round++, old = remote) {
        set_failure_note("round %u", round);
        channel_recv_text(side, key);
        OK(mcax_attach(side->mcax, key, &remote, NULL));
        if (old) {
            EXPECT_ERROR(side, MCAX_REVOKED, mcax_attach(side->mcax, old_key, &refused, NULL));
            EXPECT_ERROR(side, MCAX_REVOKED, mcax_put(old, 0, local->data, MEDIUM, NULL));
        }
        mcax_detach(old);
        OK(mcax_get(remote, 0, local->data, MEDIUM, NULL));
        EXPECT(has_pattern(local, round));
        memcpy(old_key, key, sizeof key);
        channel_barrier(side);
    }
}

/*
 * Registers new contents at the same address in each round. Every other round keeps the buffer to be sure of that; the
 * others free it, and the allocator usually returns the same address.
 */
static void reuse_one_address(struct side *side)
{
    struct buffer *buffer = NULL;
    for (unsigned round = 0; round < rounds(20); round++) {
        if (!buffer)
            buffer = buffer_new(side, MEDIUM, BLANK);
        fill(buffer, round);
        mcax_region_t *region = publish_region(side, buffer->data, MEDIUM, READ_WRITE);
        channel_barrier(side);
        OK(mcax_deregister(region, patience_ms()));
        if (round % 2 == 1) {
            buffer_free(buffer);
            buffer = NULL;
        }
    }
}

static void restart_target(struct side *side)
{
    char old_key[MAX_TEXT];
    mcax_remote_t *old = NULL, *refused = NULL;
    struct buffer *local = buffer_new(side, LARGE, INITIATOR_SEED);
    channel_recv_text(side, old_key);
    OK(mcax_attach(side->mcax, old_key, &old, NULL));
    OK(mcax_put(old, 0, local->data, LARGE, NULL));
    kill_peer(side);
    await_loss(side);

    *side = start_peer(side, 1);
    mcax_remote_t *remote = attach_published(side);
    EXPECT(mcax_remote_owner(remote) != mcax_remote_owner(old));
    EXPECT_EITHER(MCAX_REVOKED, MCAX_UNREACHABLE, mcax_attach(side->mcax, old_key, &refused, NULL));
    EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_put(old, 0, local->data, LARGE, NULL));
    read_and_write(side, remote);
}

const struct test_case region_cases[] = {
    {"allocation_is_zeroed", "mcax_alloc gives zeroed memory, whatever was allocated or freed before.",
     allocate_and_dirty, NULL, ONCE_PER_BTL},
    {"impossible_allocation_is_refused", "More memory than there is gives MCAX_NO_RESOURCE.", allocate_too_much, NULL,
     ONCE_PER_BTL},
    {"covered_memory_is_busy", "mcax_free gives MCAX_BUSY while any of the memory is registered.", free_while_covered,
     NULL, ONCE_PER_BTL},
    {"free_unmaps_in_peers",
     "mcax_free unmaps the memory in a peer that had mapped it, even if that peer makes no call.",
     expect_mapping_to_vanish, free_what_peer_maps, ONCE_PER_BTL},
    {"key_is_all_that_attach_needs", "A key is one word, and mcax_attach connects to its owner where needed.",
     attach_without_connecting, own_region, SELF | UNCONNECTED},
    {"scrambled_key_is_invalid", "A key with characters swapped, or spliced with another, is MCAX_INVALID.",
     attach_scrambled_keys, own_two_regions, SELF | ONCE_PER_BTL},
    {"any_memory_can_be_a_region", "A region may be empty, constant or on the stack.", use_unusual_regions,
     own_unusual_regions, SELF},
    {"regions_may_overlap", "Overlapping regions share their bytes, but not their bounds, rights or revocation.",
     use_overlapping_regions, own_overlapping_regions, SELF},
    {"region_for_each_request", "A thousand regions can be attached at once, each with its own bytes.",
     get_every_request, register_every_request, SELF},
    {"key_attaches_repeatedly", "Each attach gives a remote of its own, also after a detach.", attach_repeatedly,
     own_region, SELF},
    {"detach_lets_operations_finish", "Operations that are unfinished at mcax_detach still complete.", detach_at_once,
     own_destination_and_source, SELF},
    {"old_key_misses_new_memory", "With new memory at an old address, the old key is revoked and the new one works.",
     follow_new_keys, reuse_one_address, SELF},
    {"old_key_misses_new_owner", "After the owner restarts, the old key fails and the new one gives the new bytes.",
     restart_target, own_region},
    {0},
};
