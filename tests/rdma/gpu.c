/*
 * Tests when GPU memory goes to UCX, on soft-RoCE and the mock driver. gpu.sh runs it in the guest. Soft-RoCE cannot
 * reach a GPU, so for all but the first cases gpudirect.c supplies what is missing.
 */
#include "../cuda/cases/gpu.h"
#include "gpudirect.h"
#include "verbs.h"

#include <dlfcn.h>
#include <ucp/api/ucp.h>

#define UCP(name) ((__typeof__(ucp_##name) *)dlsym(dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD), "ucp_" #name))

/* Further bits of a case's `variant`. */
enum { TWO_ADAPTERS = 1 << 8, WITHOUT_CUDA_COPY = 1 << 9 };

/* An allocation above 1 MiB starts on a page in the mock, as gpudirect.c needs. */
#define POOL (2 * MIB)
#define PART (256 * KIB)

static bool is_ucx_new(void)
{
    unsigned minor;
    UCP(get_version)(&(unsigned){0}, &minor, &(unsigned){0});
    return minor >= 22;
}

static bool has_cuda_module(void)
{
    return dlopen("libuct_cuda.so.0", RTLD_LAZY | RTLD_NOLOAD) != NULL;
}

/* Connects, and only then initialises CUDA if the case has NO_GPU_INIT. */
static void set_up(struct side *side, const char *setting)
{
    const unsigned variant = this_case->variant;
    if (!(variant & WITHOUT_CUDA_COPY))
        setenv("UCX_TLS", "rc_verbs,ud_verbs,cuda_copy,cuda_ipc", 1);
    if (variant & TWO_ADAPTERS)
        use_both_devices();
    open_and_connect(side, setting);
    if (this_case->flags & NO_GPU_INIT) {
        EXPECT_EQUAL(0, mock_count("cuInit"));
        start_gpu();
    }
    const bool can_pay = is_ucx_new() && variant & (PEER_MEMORY | DMA_BUF) && !(this_case->flags & NO_GPU_INIT);
    EXPECT_EQUAL(can_pay, has_cuda_module());
}

/* ---- Staging ---- */

static const char *expected_reason(void)
{
    const unsigned variant = this_case->variant;
    return !(variant & (PEER_MEMORY | DMA_BUF)) ? "no RDMA adapter of this machine can reach GPU memory"
           : !is_ucx_new()                      ? "only to UCX 1.22 or later"
           : variant & REFUSES_PAGES            ? "an RDMA adapter has refused this GPU memory"
           : variant & TWO_ADAPTERS             ? "not registered this GPU memory with the adapter rxe1"
           : variant & WITHOUT_CUDA_COPY        ? "UCX has no transport cuda_copy"
                                                : "CUDA was initialised after UCX had started";
}

static mcax_remote_t *attach_staged(struct side *side)
{
    capture_log();
    mcax_remote_t *remote = attach_expecting_path(side, NULL);
    const bool has_warned = captured_log_contains(expected_reason());
    EXPECT_TEXT("ucx:staged", mcax_remote_path(remote));
    set_failure_note("the reason is: %s", mcax_remote_path_reason(remote));
    EXPECT(has_warned && strstr(mcax_remote_path_reason(remote), expected_reason()));
    return remote;
}

static void use_staged_region(struct side *side)
{
    set_up(side, "verbose=0");
    mcax_remote_t *remote = attach_staged(side);
    struct buffer *local = buffer_new(side, POOL, BLANK);
    OK(mcax_get(remote, 0, local->data, PART, NULL));
    EXPECT(part_has_pattern(local, 0, PART, TARGET_SEED, 0));
    EXPECT_EQUAL(PART, counter_of(side, "staged_bytes"));
    EXPECT_EQUAL(0, counter_of(side, "btl_ucx_rma_bytes"));
}

static void own_gpu_region(struct side *side)
{
    set_up(side, NULL);
    publish_new_region(side, POOL, READ_WRITE);
}

static void expect_refusals(struct side *side)
{
    set_up(side, "require_direct=true");
    char key[MAX_TEXT];
    mcax_remote_t *remote;
    channel_recv_text(side, key);
    EXPECT_ERROR(side, MCAX_UNSUPPORTED, mcax_attach(side->mcax, key, &remote, NULL));
    EXPECT(strstr(mcax_last_error(), expected_reason()));

    remote = attach_expecting_path(side, "ucx:rma");
    struct buffer *local = buffer_new(side, POOL, BLANK);
    EXPECT_ERROR(side, MCAX_UNSUPPORTED, mcax_get(remote, 0, local->data, PART, NULL));
    EXPECT(strstr(mcax_last_error(), "require_direct"));
    EXPECT(this_case->variant & REFUSES_PAGES || strstr(mcax_last_error(), expected_reason()));
    EXPECT_ERROR(side, MCAX_UNSUPPORTED, mcax_send(side->mcax, side->peer, TAG, local->data, PART, NULL));
    EXPECT(strstr(mcax_last_error(), "require_direct"));
    EXPECT(this_case->variant & REFUSES_PAGES || strstr(mcax_last_error(), expected_reason()));
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
    channel_barrier(side);
}

static void own_both_kinds(struct side *side)
{
    own_gpu_region(side);
    publish_region(side, buffer_of(side, &malloc_memory, PART, TARGET_SEED)->data, PART, READ_WRITE);
    start_recv(side, TAG, PART); /* the sender may register its buffer only once the receiver asks for it */
    channel_barrier(side);
    EXPECT(abort_and_wait(side->done) != MCAX_OK);
}

/* ---- The direct path ---- */

static void expect_no_side_effects(struct side *side)
{
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
    EXPECT_EQUAL(0, mock_count("cuCtxSetFlags"));
    EXPECT_EQUAL(0, mock_count("cuPointerSetAttribute"));
    EXPECT_EQUAL(0, mock_count("cuIpcOpenMemHandle_v2"));
}

static void put_and_get_each_size(struct side *side, mcax_remote_t *remote, const struct memory_kind *kind)
{
    static const size_t sizes[] = {1, 8, 64, 65, 4 * KIB, PART};
    struct buffer *source = buffer_of(side, kind, POOL, BLANK), *copy = buffer_of(side, kind, POOL, BLANK);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        const uint64_t seed = 2 * i + (kind == &gpu_memory);
        set_failure_note("%zu bytes", sizes[i]);
        fill_part(source, 0, sizes[i], seed);
        const uint64_t copies = mock_count("cuMemcpyAsync");
        OK(mcax_put(remote, 0, source->data, sizes[i], side->done));
        OK(await(side->done));
        OK(mcax_get(remote, 0, copy->data, sizes[i], side->done));
        OK(await(side->done));
        EXPECT_EQUAL(copies, mock_count("cuMemcpyAsync"));
        EXPECT(part_has_pattern(copy, 0, sizes[i], seed, 0));
    }
}

/* The owner is stopped for the second round, so no emulation could serve it. The first has wired up the ep. */
static void use_direct_region(struct side *side)
{
    set_up(side, "verbose=0");
    if (!is_ucx_new()) {
        attach_staged(side);
        return;
    }
    mcax_remote_t *remote = attach_expecting_path(side, "ucx:rma");
    put_and_get_each_size(side, remote, &malloc_memory);
    stop_peer(side);
    put_and_get_each_size(side, remote, &gpu_memory);
    resume_peer(side);
    channel_barrier(side);
    channel_barrier(side);
    send_pattern(side, TAG, POOL, INITIATOR_SEED);
    expect_no_side_effects(side);
}

static void own_part_of_pool(struct side *side)
{
    set_up(side, NULL);
    struct buffer *pool = buffer_new(side, POOL, TARGET_SEED);
    mcax_region_t *region = publish_region(side, pool->data + MIB, PART, READ_WRITE);
    if (!is_ucx_new())
        return;
    channel_barrier(side);
    EXPECT(part_has_pattern(pool, MIB, PART, 11, 0) && part_has_pattern(pool, 0, MIB, TARGET_SEED, 0));
    EXPECT(registered_gpu_bytes >= PART && registered_gpu_bytes <= PART + 8 * KIB);
    OK(mcax_deregister(region, patience_ms()));
    EXPECT_EQUAL(0, registered_gpu_bytes);
    channel_barrier(side);
    recv_pattern(side, TAG, POOL, INITIATOR_SEED);
    expect_no_side_effects(side);
}

static void use_direct_region_from_host(struct side *side)
{
    open_and_connect(side, "accelerator=^cuda");
    mcax_remote_t *remote = attach_expecting_path(side, is_ucx_new() ? "ucx:rma" : "ucx:staged");
    put_and_get_each_size(side, remote, &malloc_memory);
    if (!is_ucx_new())
        return;
    stop_peer(side);
    put_and_get_each_size(side, remote, &malloc_memory);
    resume_peer(side);
}

/*
 * The put has one operation for each range, and one that reads back from the GPU's although that is not the last. Where
 * the GPU's range is staged, only the other has an operation.
 */
static void put_to_both_kinds(struct side *side)
{
    set_up(side, NULL);
    mcax_remote_t *remote = attach_expecting_path(side, is_ucx_new() ? "ucx:rma" : "ucx:staged");
    const struct buffer *source = buffer_of(side, &malloc_memory, 2 * KIB, INITIATOR_SEED);
    OK(mcax_put(remote, 0, source->data, source->size, NULL));
    EXPECT_EQUAL(is_ucx_new() ? 3 : 1, counter_of(side, "btl_ucx_rma_operations"));
    channel_barrier(side);
}

static void own_region_of_both_kinds(struct side *side)
{
    set_up(side, NULL);
    const struct buffer *gpu = buffer_new(side, POOL, BLANK), *host = buffer_of(side, &malloc_memory, KIB, BLANK);
    mcax_region_t *region;
    OK(mcax_register_ranges(side->mcax, (mcax_range_t[]){{gpu->data, KIB}, {host->data, KIB}}, 2, READ_WRITE, &region));
    channel_send_text(side, mcax_region_key(region));
    channel_barrier(side);
    EXPECT(part_has_pattern(gpu, 0, KIB, INITIATOR_SEED, 0) && part_has_pattern(host, 0, KIB, INITIATOR_SEED, KIB));
}

/* ---- Allocations that are in no region ---- */

static void get_each_part(mcax_remote_t *remote, const struct buffer *local)
{
    for (size_t offset = 0; offset < POOL; offset += PART)
        OK(mcax_get(remote, offset, local->data + offset, PART, NULL));
}

/* The mock gives the second allocation the address of the first, whose registration is still cached then. */
static void reuse_address(struct side *side)
{
    set_up(side, "verbose=0");
    if (!is_ucx_new()) {
        attach_staged(side);
        return;
    }
    mcax_remote_t *remote = attach_expecting_path(side, "ucx:rma");
    struct buffer *local = buffer_new(side, POOL, BLANK);
    const uintptr_t address = (uintptr_t)local->data;
    get_each_part(remote, local);
    OK(mcax_send(side->mcax, side->peer, TAG, local->data, POOL, NULL));
    EXPECT_EQUAL(1, counter_of(side, "registrations_made"));

    buffer_free(local);
    local = buffer_new(side, POOL, BLANK);
    EXPECT_EQUAL(address, (uintptr_t)local->data);
    get_each_part(remote, local);
    EXPECT(has_pattern(local, TARGET_SEED));
    EXPECT_EQUAL(2, counter_of(side, "registrations_made"));
    EXPECT_SOON(counter_of(side, "registered_bytes") == 0);
    EXPECT_EQUAL(0, registered_gpu_bytes);
    expect_no_side_effects(side);
}

static void own_region_and_receive(struct side *side)
{
    own_gpu_region(side);
    if (is_ucx_new())
        recv_pattern(side, TAG, POOL, TARGET_SEED);
}

/* ---- Another user of the same libucp ---- */

static void start_ucx_after_mcax(struct side *side)
{
    set_up(side, NULL);
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    ucp_context_h context;
    /* Debian's release has no CUDA modules, and would tell this user so on stdout. */
    if (!is_ucx_new())
        setenv("UCX_TLS", "rc_verbs,ud_verbs", 1);
    EXPECT_EQUAL(UCS_OK, UCP(init_version)(UCP_API_MAJOR, UCP_API_MINOR, &params, NULL, &context));
    EXPECT_EQUAL(UCS_OK, UCP(context_query)(context, &attributes));
    EXPECT_EQUAL(is_ucx_new(), (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0);
    UCP(cleanup)(context);
    exchange_messages(side, SMALL);
}

static void answer_message(struct side *side)
{
    set_up(side, NULL);
    exchange_messages(side, SMALL);
}

#define FAR (BARE | FAR_PEERS)
#define LATE (FAR | NO_GPU_INIT)

static const struct test_case cases[] = {
    {"soft_roce_stages", "Where no adapter reaches the GPU, the path is ucx:staged, and the warning says why.",
     use_staged_region, own_gpu_region, FAR | FULL_ONLY},
    {"soft_roce_is_not_direct", "There require_direct refuses regions, local buffers and messages, and says why.",
     expect_refusals, own_both_kinds, FAR},
    {"refused_pages_stage", "GPU memory that the adapter refuses is staged.", use_staged_region, own_gpu_region,
     FAR | FULL_ONLY, PEER_MEMORY | REFUSES_PAGES},
    {"refused_pages_are_not_direct", "require_direct refuses GPU memory that the adapter refuses.", expect_refusals,
     own_both_kinds, FAR | FULL_ONLY, PEER_MEMORY | REFUSES_PAGES},
    {"one_blind_adapter_stages", "GPU memory that UCX registers with only some adapters is staged.", use_staged_region,
     own_gpu_region, FAR | FULL_ONLY, DMA_BUF | TWO_ADAPTERS},
    {"dma_buf_needs_early_cuda", "With only dma-buf, CUDA that starts after UCX is staged.", use_staged_region,
     own_gpu_region, LATE | FULL_ONLY, DMA_BUF},
    {"dma_buf_needs_cuda_copy", "With only dma-buf, a UCX without cuda_copy stages.", use_staged_region, own_gpu_region,
     FAR | FULL_ONLY, DMA_BUF | WITHOUT_CUDA_COPY},
    {"direct_by_peer_memory", "With nvidia-peermem the adapter moves GPU memory, and has only the region's own range.",
     use_direct_region, own_part_of_pool, FAR | FULL_ONLY, PEER_MEMORY},
    {"direct_by_dma_buf", "The same holds with dma-buf.", use_direct_region, own_part_of_pool, FAR, DMA_BUF},
    {"direct_with_late_cuda", "With nvidia-peermem, the same holds for CUDA that starts after the connection.",
     use_direct_region, own_part_of_pool, LATE, PEER_MEMORY},
    {"direct_from_host_only_process", "An initiator that has no accelerator reaches a GPU region directly too.",
     use_direct_region_from_host, own_gpu_region, FAR | FULL_ONLY, PEER_MEMORY},
    {"allocation_is_registered_once",
     "A GPU allocation is registered once, is never taken for the next, and is let go.", reuse_address,
     own_region_and_receive, FAR | FULL_ONLY, PEER_MEMORY},
    {"put_reads_back_from_the_gpu", "A put that covers GPU memory and then host memory reads back from the GPU's.",
     put_to_both_kinds, own_region_of_both_kinds, FAR | FULL_ONLY, PEER_MEMORY},
    {"later_user_of_ucx_has_cuda", "mcax does not initialise CUDA, and a later user of its libucp still gets CUDA.",
     start_ucx_after_mcax, answer_message, LATE | FULL_ONLY},
    {0},
};

const struct test_case *const case_tables[] = {cases, NULL};

struct configuration configurations[] = {
    {.name = "verbs:gpu", .settings = {"btl=ucx", "verbose=-1"}, .memory = &gpu_memory, .transport = "ucx"},
    {0},
};
