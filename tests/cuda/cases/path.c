/* Which path GPU memory takes, and what is refused. */
#include "gpu.h"

static const struct memory_kind *const kinds[] = {&heap_memory,    &library_memory, &pinned_memory, &plain_memory,
                                                  &managed_memory, &pooled_memory,  &mapped_memory};

enum { PAGES = 300, PAGE = 1000, PAGED_SIZE = 2 * PAGES * PAGE };

/* Every other page, in reverse. */
static void move_pages(struct side *side, mcax_remote_t *remote)
{
    mcax_span_t spans[PAGES];
    for (uint64_t i = 0; i < PAGES; i++)
        spans[i] = (mcax_span_t){2 * i * PAGE, 2 * (PAGES - 1 - i) * PAGE, PAGE};
    struct buffer *pages = buffer_new(side, PAGED_SIZE, HOLDERS), *whole = buffer_new(side, PAGED_SIZE, BLANK);
    OK(mcax_putv(remote, pages->data, spans, PAGES, NULL));
    OK(mcax_get(remote, 0, whole->data, PAGED_SIZE, NULL));
    fill(pages, BLANK);
    OK(mcax_getv(remote, pages->data, spans, PAGES, NULL));
    for (size_t i = 0; i < PAGES; i++) {
        const mcax_span_t span = spans[i];
        EXPECT(part_holds(whole, span.remote, PAGE, HOLDERS, span.local) &&
               part_holds(whole, span.remote + PAGE, PAGE, OWNERS, span.remote + PAGE));
        EXPECT(part_holds(pages, span.local, PAGE, HOLDERS, span.local) &&
               part_holds(pages, span.local + PAGE, PAGE, BLANK, span.local + PAGE));
    }
    buffer_free(pages);
    buffer_free(whole);
}

/* ompi#6799 and ucx#11283 are among them. */
static void pair_every_kind(struct side *side)
{
    enter_primary();
    for (size_t i = 0; i < COUNT_OF(kinds) * COUNT_OF(kinds); i++) {
        size_t owners = i / COUNT_OF(kinds), holders = i % COUNT_OF(kinds);
        note("the owner's kind %zu and the holder's %zu", owners, holders);
        side->memory = kinds[is_lead(side) ? holders : owners];
        exchange_messages(side, SMALL);
        exchange_messages(side, 2 * MIB + 5);
        if (is_lead(side)) {
            mcax_remote_t *remote = attach_by(side, kinds[owners] == &plain_memory ? "smcuda:cuda_ipc"
                                                    : owners > 3                   ? "smcuda:staged"
                                                                                   : NULL);
            read_and_write(side, remote);
            move_pages(side, remote);
            mcax_detach(remote);
            meet(side);
        } else {
            struct offer offer = offer_region(side, 2 * MIB + 5, READ_WRITE);
            meet(side);
            OK(mcax_deregister(offer.region, patience_ms()));
            buffer_free(offer.buffer);
        }
    }
}

/* ---- Reasons ---- */

static const struct obstacle {
    const struct memory_kind *kind;
    const char *setting, *owners_devices, *reason;
} obstacles[] = {
    {&managed_memory, NULL, NULL, "managed"},
    {&pooled_memory, NULL, NULL, "cudaMallocAsync"},
    {&mapped_memory, NULL, NULL, "expandable_segments"},
    {&plain_memory, "btl_smcuda_use_cuda_ipc=false", NULL, "use_cuda_ipc is false"},
    {&plain_memory, "btl_smcuda_use_cuda_ipc_same_gpu=false", NULL, "same_gpu is false"},
    {&plain_memory, "rcache=^gpusm,rgpusm", NULL, "gpusm is unused"},
    {&plain_memory, NULL, "2", "out of this process's reach"},
};

static void own_behind_obstacle(struct side *side)
{
    const struct obstacle *obstacle = &obstacles[this_case->variant];
    if (obstacle->owners_devices)
        setenv("CUDA_VISIBLE_DEVICES", obstacle->owners_devices, 1);
    enter_primary();
    open_and_connect(side, obstacle->setting);
    side->memory = obstacle->kind;
    tell_text(side, mcax_region_key(offer_region(side, MEDIUM, READ_WRITE).region));
    send_pattern(side, TAG, MEDIUM, 1);

    mcax_message_t greeting;
    struct buffer *buffer = buffer_new(side, MEDIUM, 1);
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, NULL, 0, &greeting, NULL));
    EXPECT_REFUSAL(side, MCAX_UNSUPPORTED, mcax_send(side->mcax, greeting.from, TAG, buffer->data, MEDIUM, NULL));
    meet(side);
}

/* nixl#1754, ompi#11949 */
static void learn_of_obstacle(struct side *side)
{
    const struct obstacle *obstacle = &obstacles[this_case->variant];
    if (obstacle->owners_devices)
        need_double();
    start_gpu();
    open_and_connect(side, "verbose=0");
    capture_log();
    mcax_remote_t *remote = attach_by(side, NULL);
    EXPECT(log_held(obstacle->reason));
    EXPECT_TEXT("smcuda:staged", mcax_remote_path(remote));
    read_and_write(side, remote);
    recv_pattern(side, TAG, MEDIUM, 1);

    char key[MAX_TEXT];
    struct side strict = *side;
    open_context(&strict, "require_direct=true");
    hear_text(side, key);
    EXPECT_REFUSAL(&strict, MCAX_UNSUPPORTED, mcax_attach(strict.mcax, key, &remote, NULL));
    EXPECT(strstr(mcax_last_error(), obstacle->reason) && !remote);
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    OK(mcax_connect(strict.mcax, side->address, &strict.peer, NULL));
    OK(mcax_send(strict.mcax, strict.peer, TAG, NULL, 0, NULL));
    EXPECT_REFUSAL(&strict, MCAX_UNSUPPORTED,
                   mcax_recv(strict.mcax, strict.peer, TAG, buffer->data, MEDIUM, NULL, NULL));
    EXPECT(holds(buffer, BLANK));
    meet(side);
    close_context(&strict);
}

static void own_host_and_gpu_regions(struct side *side)
{
    own_region(side);
    recv_pattern(side, TAG, SMALL, 1);
    side->memory = &heap_memory;
    own_region(side);
}

static void refuse_local_buffer(struct side *side)
{
    read_and_write(side, attach_offer(side));
    send_pattern(side, TAG, SMALL, 1);
    mcax_remote_t *on_host = attach_by(side, NULL);
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    EXPECT_REFUSAL(side, MCAX_UNSUPPORTED, mcax_get(on_host, 0, buffer->data, MEDIUM, NULL));
    EXPECT(holds(buffer, BLANK));
    enter_primary();
    buffer = buffer_of(side, &managed_memory, MEDIUM, 1);
    EXPECT_REFUSAL(side, MCAX_UNSUPPORTED, mcax_send(side->mcax, side->peer, TAG, buffer->data, MEDIUM, NULL));
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
}

/* The owner's first device is the holder's second, and then one that the holder cannot see. */
static void meet_across_ordinals(struct side *side)
{
    need_double();
    setenv("CUDA_VISIBLE_DEVICES", is_lead(side) ? (this_case->variant ? "0" : "0,1") : "1,0", 1);
    start_gpu();
    open_and_connect(side, "btl_smcuda_use_cuda_ipc_same_gpu=false");
    if (is_lead(side))
        read_and_write(side, attach_offer(side));
    else
        own_region(side);
}

static void reach_past_allocation(struct side *side)
{
    mcax_remote_t *remote = attach_offer(side);
    mcax_region_t *region = NULL;
    char *data = NULL;
    OK(mcax_gpu_alloc(side->mcax, 2 * MIB, (void **)&data));
    EXPECT_REFUSAL(side, MCAX_INVALID, mcax_send(side->mcax, side->peer, TAG, data + 1, 2 * MIB, NULL));
    EXPECT_REFUSAL(side, MCAX_INVALID, mcax_recv(side->mcax, side->peer, TAG, data, 2 * MIB + 1, NULL, NULL));
    EXPECT_REFUSAL(side, MCAX_INVALID, mcax_register(side->mcax, data, 2 * MIB + 1, MCAX_READ, &region));
    EXPECT_REFUSAL(side, MCAX_INVALID,
                   mcax_getv(remote, data, (mcax_span_t[]){{0, 0, 8}, {2 * MIB - 7, 8, 8}}, 2, NULL));
    EXPECT_REFUSAL(side, MCAX_UNSUPPORTED, mcax_atomic(remote, 0, 8, MCAX_ADD, 1, NULL, NULL));
}

static void reach_into_hole(struct side *side)
{
    enter_primary();
    mcax_remote_t *remote = attach_offer(side);
    char *base = mapped_memory.allocate(NULL, 4 * MIB);
    CU(cuMemUnmap, address_of(base + 2 * MIB), 2 * MIB);
    mcax_span_t spans[8];
    for (uint64_t i = 0; i < COUNT_OF(spans); i++)
        spans[i] = (mcax_span_t){i * 400 * KIB, i * KIB, 8};
    EXPECT_REFUSAL(side, MCAX_SYSTEM, mcax_getv(remote, base, spans, COUNT_OF(spans), NULL));
    read_and_write(side, remote);
}

static void receive_from_host(struct side *side)
{
    start_gpu();
    open_and_connect(side, "verbose=0");
    capture_log();
    recv_pattern(side, TAG, LARGE, 1);
    EXPECT(log_held("the sender's buffer is host memory"));
}

static void send_from_host(struct side *side)
{
    side->memory = &heap_memory;
    open_and_connect(side, NULL);
    send_pattern(side, TAG, LARGE, 1);
}

#define OBSTACLE(name, index)                                                                                \
    {                                                                                                        \
        name "_is_staged", "The path and the log say so, and require_direct refuses it.", learn_of_obstacle, \
            own_behind_obstacle, BARE | COLD, index                                                          \
    }

const struct behaviour path_cases[] = {
    {"unmapped_span_poisons_nothing", "A span in a hole of a reservation fails its transfer, and not the process.",
     reach_into_hole, own_region},
    {"staged_message_is_logged", "A large message from the host into a GPU says that it is staged.", receive_from_host,
     send_from_host, BARE | COLD},
    {"every_pairing_moves", "Messages, blocks and vectors move between any two kinds of memory.", pair_every_kind,
     pair_every_kind},
    OBSTACLE("managed_memory", 0),
    OBSTACLE("pooled_memory", 1),
    OBSTACLE("mapped_memory", 2),
    OBSTACLE("memory_without_ipc", 3),
    OBSTACLE("same_gpu_on_request", 4),
    OBSTACLE("memory_without_caches", 5),
    OBSTACLE("unreachable_gpu", 6),
    {"require_direct_refuses_local_buffer", "Where the local buffer is the cause, the transfer is refused.",
     refuse_local_buffer, own_host_and_gpu_regions, .settings = {"require_direct=true"}},
    {"gpus_are_known_by_uuid", "Equal ordinals are not one GPU.", meet_across_ordinals, meet_across_ordinals,
     BARE | COLD, 0},
    {"hidden_gpu_is_reached", "A GPU that this process cannot see may still be opened.", meet_across_ordinals,
     meet_across_ordinals, BARE | COLD, 1},
    {"bad_gpu_buffers_are_refused", "A buffer must lie in one allocation, and atomics need host memory.",
     reach_past_allocation, own_region},
    {0},
};
