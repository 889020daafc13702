/* Which path each kind of GPU memory takes, how a fallback to staging is reported, and which buffers are refused. */
#include "gpu.h"

static const struct memory_kind *const kinds[] = {&malloc_memory,  &library_memory, &pinned_memory, &device_memory,
                                                  &managed_memory, &pooled_memory,  &vmm_memory};

enum { PAGES = 300, PAGE = 1000, PAGED_SIZE = 2 * PAGES * PAGE };

/* Puts and gets a vector of every other page, in reverse order, and checks that the pages between are unchanged. */
static void move_pages(struct side *side, mcax_remote_t *remote)
{
    mcax_span_t spans[PAGES];
    for (uint64_t i = 0; i < PAGES; i++)
        spans[i] = (mcax_span_t){2 * i * PAGE, 2 * (PAGES - 1 - i) * PAGE, PAGE};
    struct buffer *pages = buffer_new(side, PAGED_SIZE, INITIATOR_SEED), *whole = buffer_new(side, PAGED_SIZE, BLANK);
    OK(mcax_putv(remote, pages->data, spans, PAGES, NULL));
    OK(mcax_get(remote, 0, whole->data, PAGED_SIZE, NULL));
    fill(pages, BLANK);
    OK(mcax_getv(remote, pages->data, spans, PAGES, NULL));
    for (size_t i = 0; i < PAGES; i++) {
        const mcax_span_t span = spans[i];
        EXPECT(part_has_pattern(whole, span.remote, PAGE, INITIATOR_SEED, span.local) &&
               part_has_pattern(whole, span.remote + PAGE, PAGE, TARGET_SEED, span.remote + PAGE));
        EXPECT(part_has_pattern(pages, span.local, PAGE, INITIATOR_SEED, span.local) &&
               part_has_pattern(pages, span.local + PAGE, PAGE, BLANK, span.local + PAGE));
    }
    buffer_free(pages);
    buffer_free(whole);
}

/* Tries every pair of kinds of memory. kinds[4] and later are GPU memory that CUDA IPC cannot export. */
static void pair_every_kind(struct side *side)
{
    use_primary_context();
    for (size_t i = 0; i < COUNT_OF(kinds) * COUNT_OF(kinds); i++) {
        size_t target_kind = i / COUNT_OF(kinds), initiator_kind = i % COUNT_OF(kinds);
        set_failure_note("the target's kind %zu and the initiator's %zu", target_kind, initiator_kind);
        side->memory = kinds[is_lead(side) ? initiator_kind : target_kind];
        exchange_messages(side, SMALL);
        exchange_messages(side, 2 * MIB + 5);
        if (is_lead(side)) {
            mcax_remote_t *remote = attach_expecting_path(side, kinds[target_kind] == &device_memory ? "smcuda:cuda_ipc"
                                                                : target_kind > 3 ? "smcuda:gpu_staged"
                                                                                  : NULL);
            read_and_write(side, remote);
            move_pages(side, remote);
            mcax_detach(remote);
            channel_barrier(side);
        } else {
            struct published_region published = publish_new_region(side, 2 * MIB + 5, READ_WRITE);
            channel_barrier(side);
            OK(mcax_deregister(published.region, patience_ms()));
            buffer_free(published.buffer);
        }
    }
}

/* ---- Fallbacks to staging ---- */

/*
 * Conditions on the target that rule out CUDA IPC, each with the text that the initiator's log and error must contain.
 */
static const struct fallback {
    const struct memory_kind *kind;
    const char *setting, *target_devices, *reason;
    bool is_relayed; /* through a GPU buffer, and not through the host */
} fallbacks[] = {
    {&managed_memory, NULL, NULL, "managed", true},
    {&pooled_memory, NULL, NULL, "cudaMallocAsync", true},
    {&vmm_memory, NULL, NULL, "expandable_segments", true},
    {&device_memory, "btl_smcuda_use_cuda_ipc=false", NULL, "use_cuda_ipc is false", false},
    {&device_memory, "btl_smcuda_use_cuda_ipc_same_gpu=false", NULL, "same_gpu is false", false},
    {&device_memory, "rcache=^gpusm,rgpusm", NULL, "gpusm is unused", false},
    {&device_memory, NULL, "2", "out of this process's reach", false},
    {&pooled_memory, "relay_buffer_size=0", NULL, "cudaMallocAsync", false},
};

static void register_staged_region(struct side *side)
{
    const struct fallback *fallback = &fallbacks[this_case->variant];
    if (fallback->target_devices)
        setenv("CUDA_VISIBLE_DEVICES", fallback->target_devices, 1);
    use_primary_context();
    open_and_connect(side, fallback->setting);
    side->memory = fallback->kind;
    channel_send_text(side, mcax_region_key(publish_new_region(side, MEDIUM, READ_WRITE).region));
    send_pattern(side, TAG, MEDIUM, 1);

    mcax_message_t hello;
    struct buffer *buffer = buffer_new(side, MEDIUM, 1);
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, NULL, 0, &hello, NULL));
    EXPECT_ERROR(side, MCAX_UNSUPPORTED, mcax_send(side->mcax, hello.from, TAG, buffer->data, MEDIUM, NULL));
    channel_barrier(side);
}

/* A default context must stage the transfers and log why. A second one, with require_direct, must refuse them. */
static void expect_staging_and_reason(struct side *side)
{
    const struct fallback *fallback = &fallbacks[this_case->variant];
    if (fallback->target_devices)
        require_mock();
    start_gpu();
    open_and_connect(side, "verbose=0");
    capture_log();
    mcax_remote_t *remote = attach_expecting_path(side, NULL);
    EXPECT(captured_log_contains(fallback->reason));
    EXPECT_TEXT(fallback->is_relayed ? "smcuda:gpu_staged" : "smcuda:staged", mcax_remote_path(remote));
    read_and_write(side, remote);
    recv_pattern(side, TAG, MEDIUM, 1);
    EXPECT_EQUAL(5 * MEDIUM, counter_of(side, fallback->is_relayed ? "relayed_bytes" : "staged_bytes"));

    char key[MAX_TEXT];
    struct side strict = *side;
    open_context(&strict, "require_direct=true");
    channel_recv_text(side, key);
    EXPECT_ERROR(&strict, MCAX_UNSUPPORTED, mcax_attach(strict.mcax, key, &remote, NULL));
    EXPECT(strstr(mcax_last_error(), fallback->reason) && !remote);
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    OK(mcax_connect(strict.mcax, side->address, &strict.peer, NULL));
    OK(mcax_send(strict.mcax, strict.peer, TAG, NULL, 0, NULL));
    EXPECT_ERROR(&strict, MCAX_UNSUPPORTED, mcax_recv(strict.mcax, strict.peer, TAG, buffer->data, MEDIUM, NULL, NULL));
    EXPECT(strstr(mcax_last_error(), fallback->reason) || strstr(mcax_last_error(), "the sender cannot share"));
    EXPECT(has_pattern(buffer, BLANK));
    channel_barrier(side);
    close_context(&strict);
}

static void register_gpu_and_host_regions(struct side *side)
{
    own_region(side);
    recv_pattern(side, TAG, SMALL, 1);
    side->memory = &malloc_memory;
    own_region(side);
}

static void refuse_local_buffer(struct side *side)
{
    read_and_write(side, attach_published(side));
    send_pattern(side, TAG, SMALL, 1);
    mcax_remote_t *on_host = attach_expecting_path(side, NULL);
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    mcax_batch_t batch = {NULL, on_host, &(mcax_span_t){0, 0, MEDIUM}, 1};
    OK(mcax_register(side->mcax, buffer->data, MEDIUM, MCAX_READ, &batch.local));
    EXPECT_ERROR(side, MCAX_UNSUPPORTED, mcax_get(on_host, 0, buffer->data, MEDIUM, NULL));
    EXPECT(strstr(mcax_last_error(), "take it from mcax_alloc"));
    EXPECT_ERROR(side, MCAX_UNSUPPORTED, mcax_read(&batch, 1, NULL));
    EXPECT_ERROR(side, MCAX_UNSUPPORTED, mcax_put_signal(on_host, 8, buffer->data, MEDIUM, 0, MCAX_ADD, 1, NULL));
    EXPECT(has_pattern(buffer, BLANK));
    use_primary_context();
    buffer = buffer_of(side, &managed_memory, MEDIUM, 1);
    EXPECT_ERROR(side, MCAX_UNSUPPORTED, mcax_send(side->mcax, side->peer, TAG, buffer->data, MEDIUM, NULL));
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
}

/*
 * Both processes use device ordinal 0, but on different GPUs. The target's GPU is the initiator's ordinal 1 in variant
 * 0, and is not visible to the initiator in variant 1.
 */
static void transfer_across_ordinals(struct side *side)
{
    require_mock();
    setenv("CUDA_VISIBLE_DEVICES", is_lead(side) ? (this_case->variant ? "0" : "0,1") : "1,0", 1);
    start_gpu();
    open_and_connect(side, "btl_smcuda_use_cuda_ipc_same_gpu=false");
    if (is_lead(side))
        read_and_write(side, attach_published(side));
    else
        own_region(side);
}

static void overrun_allocation(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    mcax_region_t *region = NULL;
    char *data = NULL;
    OK(mcax_gpu_alloc(side->mcax, 2 * MIB, (void **)&data));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_send(side->mcax, side->peer, TAG, data + 1, 2 * MIB, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_recv(side->mcax, side->peer, TAG, data, 2 * MIB + 1, NULL, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_register(side->mcax, data, 2 * MIB + 1, MCAX_READ, &region));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_getv(remote, data, (mcax_span_t[]){{0, 0, 8}, {2 * MIB - 7, 8, 8}}, 2, NULL));
    EXPECT_ERROR(side, MCAX_UNSUPPORTED, mcax_atomic(remote, 0, 8, MCAX_ADD, 1, NULL, NULL));
}

static void get_into_unmapped_range(struct side *side)
{
    use_primary_context();
    mcax_remote_t *remote = attach_published(side);
    char *base = vmm_memory.allocate(NULL, 4 * MIB);
    CU(cuMemUnmap, address_of(base + 2 * MIB), 2 * MIB);
    mcax_span_t spans[8];
    for (uint64_t i = 0; i < COUNT_OF(spans); i++)
        spans[i] = (mcax_span_t){i * 400 * KIB, i * KIB, 8};
    EXPECT_ERROR(side, MCAX_INVALID, mcax_getv(remote, base, spans, COUNT_OF(spans), NULL));
    EXPECT(strstr(mcax_last_error(), "span 6: no GPU memory is mapped"));
    read_and_write(side, remote);
}

static void receive_from_host(struct side *side)
{
    start_gpu();
    open_and_connect(side, "verbose=0");
    capture_log();
    recv_pattern(side, TAG, LARGE, 1);
    const bool is_tcp = strcmp(this_configuration->transport, "tcp") == 0;
    EXPECT(captured_log_contains(is_tcp ? "the btl carries only host memory" : "take it from mcax_alloc"));
}

static void send_from_host(struct side *side)
{
    side->memory = &malloc_memory;
    open_and_connect(side, NULL);
    send_pattern(side, TAG, LARGE, 1);
}

#define FALLBACK(name, index)                                                                                        \
    {                                                                                                                \
        name "_is_staged", "The path is staged, the log gives the reason, and require_direct refuses the transfer.", \
            expect_staging_and_reason, register_staged_region, BARE | NO_GPU_INIT, index                             \
    }

/* For every btl. */
const struct test_case reason_cases[] = {
    {"staged_message_is_logged", "The log says why a large message from host memory into GPU memory is staged.",
     receive_from_host, send_from_host, BARE | NO_GPU_INIT},
    {0},
};

const struct test_case path_cases[] = {
    {"unmapped_span_fails_only_its_transfer",
     "A span in an unmapped part of a reservation fails its transfer, and later transfers still work.",
     get_into_unmapped_range, own_region},
    {"every_pairing_moves", "Messages, blocks and vectors move between any two kinds of memory.", pair_every_kind,
     pair_every_kind},
    FALLBACK("managed_memory", 0),
    FALLBACK("pooled_memory", 1),
    FALLBACK("vmm_memory", 2),
    FALLBACK("memory_without_ipc", 3),
    FALLBACK("same_gpu_on_request", 4),
    FALLBACK("memory_without_caches", 5),
    FALLBACK("unreachable_gpu", 6),
    FALLBACK("memory_without_relay", 7),
    {"require_direct_refuses_local_buffer",
     "require_direct refuses a transfer whose local buffer would have to be staged.", refuse_local_buffer,
     register_gpu_and_host_regions, .settings = {"require_direct=true"}},
    {"gpus_are_known_by_uuid", "Two GPUs with the same ordinal in different processes are not taken for one.",
     transfer_across_ordinals, transfer_across_ordinals, BARE | NO_GPU_INIT, 0},
    {"hidden_gpu_is_reached",
     "Memory on a GPU that CUDA_VISIBLE_DEVICES hides from this process can still be imported.",
     transfer_across_ordinals, transfer_across_ordinals, BARE | NO_GPU_INIT, 1},
    {"bad_gpu_buffers_are_refused", "A buffer must lie in one allocation, and atomics need host memory.",
     overrun_allocation, own_region},
    {0},
};
