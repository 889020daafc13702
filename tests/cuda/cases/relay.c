/* GPU memory that cannot be imported is staged through a relay buffer on the GPU, or else openly through the host. */
#include "core/peer/wire.h"
#include "gpu.h"

#include <dlfcn.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#define RELAYED "smcuda:gpu_staged"
#define SMALL_BUFFER "relay_buffer_size=256k" /* so that SIZE is many slices, and more than the buffer holds */

enum { PAGES = 300, PAGE = 2001, SIZE = PAGES * PAGE, FIRST_RANGE = 100008, WORD_SIZE = sizeof(uint64_t) };

static const struct memory_kind *const kinds[] = {&managed_memory, &pooled_memory, &vmm_memory};

/* ---- Every operation ---- */

/* The bytes that this process has copied to, from or through the host, as far as it can tell. */
static uint64_t count_host_bytes(const struct side *side)
{
    const uint64_t counted = counter_of(side, "staged_bytes") + counter_of(side, "packet_bytes");
    if (!is_mock())
        return counted;
    return counted + mock_count("bytes_pinned") + mock_count("bytes_pageable") + mock_count("bytes_through_host");
}

/* The same bytes are registered twice: as a flat region, and as two ranges with a word for signals behind them. */
static void own_memory(struct side *side)
{
    static uint64_t word;
    struct buffer *memory = buffer_new(side, SIZE, TARGET_SEED), *sent = buffer_new(side, SIZE, 1);
    struct buffer *received = buffer_new(side, SIZE, BLANK);
    const mcax_range_t ranges[] = {
        {memory->data, FIRST_RANGE}, {memory->data + FIRST_RANGE, SIZE - FIRST_RANGE}, {&word, WORD_SIZE}};
    mcax_region_t *flat = publish_region(side, memory->data, SIZE, READ_WRITE), *list;
    OK(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), READ_WRITE, &list));
    channel_send_text(side, mcax_region_key(list));

    const uint64_t host_bytes = count_host_bytes(side), relayed = counter_of(side, "relayed_bytes");
    word = 0;
    channel_barrier(side);
    OK(mcax_send(side->mcax, side->peer, TAG, sent->data, SIZE, NULL));
    OK(mcax_recv(side->mcax, side->peer, TAG, received->data, SIZE, NULL, NULL));
    channel_barrier(side);
    OK(mcax_deregister(flat, patience_ms()));
    OK(mcax_deregister(list, patience_ms()));
    EXPECT_EQUAL(host_bytes, count_host_bytes(side));
    EXPECT_EQUAL(relayed + SIZE, counter_of(side, "relayed_bytes"));
    EXPECT(has_pattern(received, 1) && has_pattern(memory, 5) && word == 7);
}

/* Four kinds of put, with the patterns 2 to 5, are each read back by another kind of get. */
static void use_memory(struct side *side)
{
    mcax_remote_t *flat = attach_expecting_path(side, RELAYED), *list = attach_expecting_path(side, RELAYED);
    struct buffer *out[4], *in[4], *message = buffer_new(side, SIZE, BLANK);
    for (size_t i = 0; i < COUNT_OF(out); i++) {
        out[i] = buffer_new(side, SIZE, 2 + i);
        in[i] = buffer_new(side, SIZE, BLANK);
    }
    mcax_span_t reversed[PAGES];
    for (uint64_t i = 0; i < PAGES; i++)
        reversed[i] = (mcax_span_t){i * PAGE, (PAGES - 1 - i) * PAGE, PAGE};
    const mcax_stride_t every_other = {PAGES / 2, 2 * PAGE, 2 * PAGE};
    mcax_batch_t batches[] = {{NULL, flat, &(mcax_span_t){0, 0, PAGE}, 1, &every_other, 1},
                              {NULL, list, &(mcax_span_t){PAGE, PAGE, PAGE}, 1, &every_other, 1}};
    mcax_region_t *source, *sink;
    OK(mcax_register(side->mcax, out[2]->data, SIZE, MCAX_READ, &source));
    OK(mcax_register(side->mcax, in[3]->data, SIZE, MCAX_READ, &sink));

    const uint64_t host_bytes = count_host_bytes(side), relayed = counter_of(side, "relayed_bytes");
    channel_barrier(side);
    OK(mcax_recv(side->mcax, side->peer, TAG, message->data, SIZE, NULL, NULL));
    OK(mcax_send(side->mcax, side->peer, TAG, message->data, SIZE, NULL));
    OK(mcax_put(flat, 0, out[0]->data, SIZE, NULL));
    OK(mcax_getv(flat, in[0]->data, reversed, PAGES, NULL));
    OK(mcax_putv(flat, out[1]->data, reversed, PAGES, NULL));
    OK(mcax_get(list, 0, in[1]->data, SIZE, NULL));
    batches[0].local = batches[1].local = source;
    OK(mcax_write(batches, COUNT_OF(batches), NULL));
    for (size_t at = 0; at < SIZE; at += PAGE) /* more at once than the buffer has room for */
        OK(mcax_get(flat, at, in[2]->data + at, PAGE, side->done));
    OK(await(side->done));
    OK(mcax_put_signal(list, 0, out[3]->data, SIZE, SIZE, MCAX_ADD, 7, NULL));
    batches[0].local = batches[1].local = sink;
    OK(mcax_read(batches, COUNT_OF(batches), NULL));
    EXPECT_EQUAL(host_bytes, count_host_bytes(side));
    EXPECT_EQUAL(relayed + 9 * SIZE, counter_of(side, "relayed_bytes"));
    EXPECT_EQUAL(0, counter_of(side, "zero_copy_bytes"));
    EXPECT_TEXT(RELAYED, mcax_remote_path(flat));
    channel_barrier(side);

    for (const mcax_span_t *page = reversed; page < reversed + PAGES; page++)
        EXPECT(part_has_pattern(in[0], page->local, PAGE, 2, page->remote) &&
               part_has_pattern(in[1], page->remote, PAGE, 3, page->local));
    EXPECT(has_pattern(in[2], 4) && has_pattern(in[3], 5) && has_pattern(message, 1));
    OK(mcax_deregister(source, 0));
    OK(mcax_deregister(sink, 0));
}

/* A variant past the kinds has a device that cannot export descriptors, so the relay buffer is from cuMemAlloc. */
static void relay_every_operation(struct side *side)
{
    if (this_case->variant == COUNT_OF(kinds)) {
        require_mock();
        setenv("CUDA_DOUBLE_NO_DESCRIPTORS", "1", 1);
    }
    use_primary_context();
    side->memory = kinds[this_case->variant % COUNT_OF(kinds)];
    (is_lead(side) ? use_memory : own_memory)(side);
    EXPECT(!is_mock() || (mock_count("cuIpcOpenMemHandle_v2") > 0) == (this_case->variant == COUNT_OF(kinds)));
}

/* ---- Between PID namespaces. The lead's is the parent, so only one of the two cannot see the other's pid ---- */

static void take_both_roles(struct side *side)
{
    use_primary_context();
    open_context(side, "verbose=0");
    connect_sides(side);
    side->memory = &device_memory;
    publish_new_region(side, SMALL, MCAX_READ);
    capture_log();
    attach_expecting_path(side, NULL);
    EXPECT(captured_log_contains("another PID namespace"));
    (is_lead(side) ? use_memory : own_memory)(side);
    (is_lead(side) ? own_memory : use_memory)(side);
}

/* The mock's IPC always fails there, where a real driver's may work. */
static void reach_into_namespace(struct side *side)
{
    require_mock();
    *side = start_peer(side, 0);
    take_both_roles(side);
}

/* The child creates the namespace, and the grandchild is the first process in it. */
static void live_in_namespace(struct side *side)
{
    const pid_t namespace_owner = fork();
    if (namespace_owner == 0) {
        EXPECT(unshare(CLONE_NEWPID | (geteuid() == 0 ? 0 : CLONE_NEWUSER)) == 0);
        if (fork() == 0) {
            take_both_roles(side);
            close_context(side);
            _exit(EXIT_SUCCESS);
        }
    }
    int status = -1;
    EXPECT(wait(&status) > 0 && status == 0);
    if (namespace_owner == 0)
        _exit(EXIT_SUCCESS);
}

/* ---- Several GPUs ---- */

static void own_memory_on_two_gpus(struct side *side)
{
    mcax_range_t ranges[4];
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        use_device((int)(i % 2));
        struct buffer *buffer = buffer_of(side, &pooled_memory, PAGE, BLANK);
        fill_from(buffer, TARGET_SEED, i * PAGE);
        ranges[i] = (mcax_range_t){buffer->data, PAGE};
    }
    mcax_region_t *region;
    OK(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), READ_WRITE, &region));
    const uint64_t host_bytes = count_host_bytes(side);
    channel_send_text(side, mcax_region_key(region));
    channel_barrier(side);
    EXPECT_EQUAL(host_bytes, count_host_bytes(side));
    EXPECT_EQUAL(4 * 2 * PAGE, mock_count("bytes_between_gpus"));
}

static void use_memory_on_two_gpus(struct side *side)
{
    require_mock();
    read_and_write(side, attach_expecting_path(side, RELAYED));
    channel_barrier(side);
}

/* ---- Through the host after all ---- */

enum obstacle { NO_PEER_ACCESS, NO_MEMORY, NO_IPC, HOST_BUFFER };
static const char *const reasons[] = {[NO_PEER_ACCESS] = "the owner cannot copy with the relay buffer",
                                      [NO_MEMORY] = "CUDA_ERROR_OUT_OF_MEMORY",
                                      [NO_IPC] = "use_cuda_ipc is false",
                                      [HOST_BUFFER] = "the local buffer is host memory"};

static void own_behind_obstacle(struct side *side)
{
    if (this_case->variant == NO_PEER_ACCESS)
        setenv("CUDA_VISIBLE_DEVICES", "2", 1);
    use_primary_context();
    open_and_connect(side, NULL);
    side->memory = &pooled_memory;
    publish_new_region(side, MEDIUM, READ_WRITE);
    send_pattern(side, TAG, MEDIUM, 1);
}

static void meet_obstacle(struct side *side)
{
    const enum obstacle obstacle = this_case->variant;
    if (obstacle == NO_PEER_ACCESS || obstacle == NO_MEMORY)
        require_mock();
    if (obstacle == NO_IPC)
        setenv("MCAX_BTL_SMCUDA_USE_CUDA_IPC", "false", 1);
    use_primary_context();
    open_context(side, "verbose=0");
    unsetenv("MCAX_BTL_SMCUDA_USE_CUDA_IPC");
    *side = start_peer(side, 0);
    connect_sides(side);
    side->memory = obstacle == HOST_BUFFER ? &malloc_memory : &device_memory;
    if (obstacle == NO_MEMORY)
        mock_fail("cuMemCreate", 1, CUDA_ERROR_OUT_OF_MEMORY);
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    capture_log();
    mcax_remote_t *remote = attach_expecting_path(side, RELAYED);
    OK(mcax_get(remote, 0, buffer->data, MEDIUM, NULL));
    EXPECT(captured_log_contains(reasons[obstacle]) && has_pattern(buffer, TARGET_SEED));
    EXPECT_TEXT(obstacle == HOST_BUFFER ? RELAYED : "smcuda:staged", mcax_remote_path(remote));
    EXPECT(strstr(mcax_remote_path_reason(remote), obstacle == HOST_BUFFER ? "cudaMallocAsync" : "relay has failed"));
    EXPECT_EQUAL(0, counter_of(side, "relayed_bytes"));
    EXPECT_EQUAL(MEDIUM, counter_of(side, "packet_bytes"));
    read_and_write_batches(side, remote);
    recv_pattern(side, TAG, MEDIUM, 1);
    if (obstacle != NO_MEMORY || !is_full_run())
        return;
    EXPECT_SOON(mcax_get(remote, 0, buffer->data, MEDIUM, NULL) == MCAX_OK && counter_of(side, "relayed_bytes") > 0);
    EXPECT_TEXT(RELAYED, mcax_remote_path(remote));
    EXPECT(strstr(mcax_remote_path_reason(remote), "cudaMallocAsync"));
}

static void own_pooled_region(struct side *side)
{
    use_primary_context();
    side->memory = &pooled_memory;
    publish_new_region(side, SIZE, READ_WRITE);
}

static void fill_one_of_two_gpus(struct side *side)
{
    require_mock();
    mcax_remote_t *remote = attach_expecting_path(side, RELAYED);
    for (int device = 1; device >= 0; device--) {
        use_device(device);
        const struct buffer *buffer = buffer_of(side, &device_memory, SIZE, BLANK);
        mock_fail("cuMemCreate", device == 1, CUDA_ERROR_OUT_OF_MEMORY);
        OK(mcax_get(remote, 0, buffer->data, SIZE, NULL));
        EXPECT(has_pattern(buffer, TARGET_SEED));
        EXPECT_EQUAL(device == 1 ? 0 : SIZE, counter_of(side, "relayed_bytes"));
        EXPECT_TEXT("smcuda:staged", mcax_remote_path(remote));
    }
}

/* ---- The buffer's life ---- */

static void report_imports(struct side *side)
{
    own_pooled_region(side);
    channel_barrier(side);
    channel_send(side, is_mock() ? mock_count("imports") : 0);
}

static void leave_buffer_idle(struct side *side)
{
    mcax_remote_t *remote = attach_expecting_path(side, RELAYED);
    EXPECT_EQUAL(0, counter_of(side, "relay_buffers"));
    read_and_write(side, remote);
    EXPECT_SOON(counter_of(side, "relay_buffers") == 0);
    channel_barrier(side);
    EXPECT_EQUAL(0, channel_recv(side));
    read_and_write(side, remote);
    EXPECT_EQUAL(8 * SIZE, counter_of(side, "relayed_bytes"));
}

/* The relay buffer exists by then, so a put that did not wait for the stream would copy at once. */
static void put_after_stream(struct side *side)
{
    use_primary_context();
    mcax_remote_t *remote = attach_expecting_path(side, RELAYED);
    struct buffer *buffer = buffer_new(side, SIZE, BLANK), *read_back = buffer_new(side, SIZE, BLANK);
    read_and_write(side, remote);
    const struct stall stall = stall_before_filling(side, buffer, INITIATOR_SEED);
    OK(mcax_after_stream(side->done, stall.stream));
    OK(mcax_put(remote, 0, buffer->data, SIZE, side->done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    *stall.word = 1;
    OK(await(side->done));
    OK(mcax_get(remote, 0, read_back->data, SIZE, NULL));
    EXPECT(has_pattern(read_back, INITIATOR_SEED));
    EXPECT_EQUAL(6 * SIZE, counter_of(side, "relayed_bytes"));
}

/* ---- Abort, revocation and death ---- */

enum { BY_GET, BY_PUT, BY_MESSAGE };

static void start_relayed(struct side *side, mcax_remote_t *remote, const struct buffer *buffer)
{
    if (this_case->variant == BY_MESSAGE)
        OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, SIZE, NULL, side->done));
    else if (this_case->variant == BY_PUT)
        OK(mcax_put(remote, 0, buffer->data, SIZE, side->done));
    else
        OK(mcax_get(remote, 0, buffer->data, SIZE, side->done));
}

/* The owner, in the cases below. When it returns, its copy of the first slice is held on its GPU. */
static mcax_region_t *hold_first_slice(struct side *side)
{
    use_primary_context();
    side->memory = &pooled_memory;
    const struct published_region published = publish_new_region(side, SIZE, READ_WRITE);
    channel_barrier(side);
    mock_hold_copies(1);
    if (this_case->variant == BY_MESSAGE)
        OK(mcax_send(side->mcax, side->peer, TAG, published.buffer->data, SIZE, side->done));
    channel_barrier(side);
    EXPECT_SOON(mock_count("held") > 0);
    channel_barrier(side);
    return published.region;
}

/* The initiator. When it returns, its transfer is waiting for that copy. */
static struct buffer *stall_on_first_slice(struct side *side, mcax_remote_t **remote)
{
    struct buffer *buffer = buffer_new(side, SIZE, BLANK);
    *remote = attach_expecting_path(side, RELAYED);
    read_and_write(side, *remote); /* so that the owner has the relay buffer imported */
    channel_barrier(side);
    channel_barrier(side);
    start_relayed(side, *remote, buffer);
    channel_barrier(side);
    return buffer;
}

/* The owner must not get its memory back while its GPU still copies it. */
static void take_memory_back(struct side *side, mcax_region_t *region, mcax_status_t status_of_send)
{
    if (this_case->variant == BY_MESSAGE) {
        OK(mcax_abort(side->done));
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
        mock_release();
        EXPECT_EITHER(MCAX_CANCELLED, status_of_send, await(side->done));
    } else {
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_deregister(region, MOMENT_MS));
        mock_release();
        OK(mcax_deregister(region, patience_ms()));
    }
}

static void revoke_in_mid_transfer(struct side *side)
{
    take_memory_back(side, hold_first_slice(side), MCAX_CANCELLED);
}

static void suffer_revocation(struct side *side)
{
    require_mock();
    mcax_remote_t *remote;
    stall_on_first_slice(side, &remote);
    EXPECT_STATUS(this_case->variant == BY_MESSAGE ? MCAX_CANCELLED : MCAX_REVOKED, await(side->done));
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
}

static void outlive_initiator(struct side *side)
{
    require_mock();
    mcax_region_t *region = hold_first_slice(side);
    kill_peer(side);
    await_loss(side);
    take_memory_back(side, region, MCAX_PEER_LOST);
    EXPECT_SOON(mock_count("imports") == 0);
}

static void stall_until_killed(struct side *side)
{
    mcax_remote_t *remote;
    stall_on_first_slice(side, &remote);
    channel_recv(side);
}

static void hold_until_told(struct side *side)
{
    if (side->number > 0) {
        own_pooled_region(side);
        return;
    }
    hold_first_slice(side);
    channel_barrier(side);
    mock_release();
    EXPECT_STATUS(this_case->variant == BY_MESSAGE ? MCAX_CANCELLED : MCAX_OK, await(side->done));
}

static void outlive_owner(struct side *side)
{
    require_mock();
    mcax_remote_t *remote;
    const struct buffer *buffer = stall_on_first_slice(side, &remote);
    kill_peer(side);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    EXPECT_SOON(counter_of(side, "relay_buffers") == 0);
    EXPECT(has_pattern(buffer, BLANK));
}

/* Another peer is served while the first has all of its buffer, and the first's late copies reach no local buffer. */
static void abort_in_mid_transfer(struct side *side)
{
    require_mock();
    mcax_remote_t *remote;
    const struct buffer *buffer = stall_on_first_slice(side, &remote);
    stop_peer(side);
    EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));

    struct side other = start_peer(side, 1);
    read_and_write(&other, attach_expecting_path(&other, RELAYED));
    dismiss_peer(&other);

    struct buffer *later = buffer_new(side, SIZE, INITIATOR_SEED);
    OK(mcax_put(remote, 0, later->data, SIZE, side->done));
    resume_peer(side);
    channel_barrier(side);
    OK(await(side->done));
    fill(later, BLANK);
    OK(mcax_get(remote, 0, later->data, SIZE, NULL));
    EXPECT(has_pattern(later, INITIATOR_SEED) && has_pattern(buffer, BLANK));
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
}

/* A disconnect cuts the connection if the btl holds an aborted send's buffer for half a second. */
static void disconnect_during_copy(struct side *side)
{
    hold_first_slice(side);
    OK(mcax_abort(side->done));
    OK(mcax_disconnect(side->mcax, side->peer));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 1000));
    mock_release();
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
}

static void see_orderly_end(struct side *side)
{
    require_mock();
    mcax_remote_t *remote;
    stall_on_first_slice(side, &remote);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    EXPECT(strstr(mcax_last_error(), "has closed or disconnected"));
}

/* The owner's import of the relay buffer waits for its GPU. That holds up neither a deregistration nor a loss. */
static void revoke_during_import(struct side *side)
{
    const bool kills_initiator = is_lead(side);
    require_mock();
    use_primary_context();
    side->memory = &pooled_memory;
    const struct published_region published = publish_new_region(side, SIZE, READ_WRITE);
    mock_hold_stream(NULL);
    channel_barrier(side);
    EXPECT_SOON(mock_count("blocked") > 0);
    if (kills_initiator) {
        kill_peer(side);
        await_loss(side);
    }
    OK(mcax_deregister(published.region, patience_ms()));
    mock_release();
    if (!kills_initiator)
        channel_barrier(side);
    close_context(side);
    EXPECT(has_pattern(published.buffer, TARGET_SEED));
    EXPECT_EQUAL(0, mock_count("imports"));
}

static void put_until_revoked(struct side *side)
{
    require_mock();
    mcax_remote_t *remote = attach_expecting_path(side, RELAYED);
    const struct buffer *buffer = buffer_new(side, SIZE, INITIATOR_SEED);
    channel_barrier(side);
    EXPECT_STATUS(MCAX_REVOKED, mcax_put(remote, 0, buffer->data, SIZE, NULL));
    channel_barrier(side);
}

/* The allocation of the relay buffer waits for the initiator's GPU, and outlasts both the transfer and the peer. */
static void give_up_during_allocation(struct side *side)
{
    require_mock();
    use_primary_context();
    side->memory = &device_memory;
    struct buffer *buffer = buffer_new(side, SIZE, BLANK);
    const uint64_t objects = mock_count("objects");
    open_and_connect(side, NULL);
    mcax_remote_t *remote = attach_expecting_path(side, RELAYED);
    mock_hold_stream(NULL);
    OK(mcax_get(remote, 0, buffer->data, SIZE, side->done));
    EXPECT_SOON(mock_count("blocked") > 0);
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    OK(mcax_get(remote, 0, buffer->data, SIZE, side->done));
    OK(mcax_disconnect(side->mcax, side->peer));
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    dismiss_peer(side);
    mock_release();
    close_context(side);
    EXPECT(has_pattern(buffer, BLANK));
    EXPECT_EQUAL(objects, mock_count("objects"));
}

static void connect_and_own(struct side *side)
{
    open_and_connect(side, NULL);
    own_pooled_region(side);
}

/* An operation's id has so many generations, and the latest to be freed is the next to be used. */
enum { ID_GENERATIONS = 1024 };

/* The import for the first message ends only when a message from host memory has that one's id. */
static void reuse_id_of_send(struct side *side)
{
    use_primary_context();
    const struct buffer *first = buffer_of(side, &pooled_memory, MEDIUM, 1);
    const struct buffer *later = buffer_of(side, &malloc_memory, LARGE, 2);
    mock_hold_stream(NULL);
    OK(mcax_send(side->mcax, side->peer, TAG, first->data, MEDIUM, side->done));
    EXPECT_SOON(mock_count("blocked") > 0);
    channel_barrier(side);
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    for (int i = 1; i < ID_GENERATIONS; i++) {
        OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, side->done));
        EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));
    }
    OK(mcax_send(side->mcax, side->peer, TAG + 1, later->data, LARGE, side->done));
    mock_release();
    side->memory = &pooled_memory;
    send_pattern(side, TAG, MEDIUM, 3);
    OK(await(side->done));
}

static void abort_during_import(struct side *side)
{
    require_mock();
    start_recv(side, TAG, MEDIUM);
    channel_barrier(side);
    EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));
    recv_pattern(side, TAG, MEDIUM, 3); /* its request waits for the same import, behind the first one's */
    side->memory = &malloc_memory;
    recv_pattern(side, TAG + 1, LARGE, 2);
}

/* ---- Altered plugins in the initiator ---- */

/* Later contexts prefer `copy` to the built plugin of that name. The caller gives it a table of operations. */
static void copy_plugin(struct side *side, mcax_component_t *copy, const char *file, const char *symbol)
{
    open_context(side, NULL);
    void *plugin = dlopen(file, RTLD_NOW | RTLD_NOLOAD);
    EXPECT(plugin);
    *copy = *(const mcax_component_t *)dlsym(plugin, symbol);
    close_context(side);
}

static void own_and_send(struct side *side)
{
    connect_and_own(side);
    send_pattern(side, TAG, MEDIUM, 1);
}

static void use_older_accelerator(struct side *side)
{
    static mcax_component_t component;
    static mcax_accelerator_ops_t ops;
    copy_plugin(side, &component, "mcax_accelerator_cuda.so", "mcax_accelerator_cuda_component");
    ops = *(const mcax_accelerator_ops_t *)component.ops;
    ops.size = offsetof(mcax_accelerator_ops_t, mark_on);
    component.ops = &ops;
    OK(mcax_add_component(&component));
    open_and_connect(side, NULL);
    read_and_write(side, attach_expecting_path(side, "smcuda:staged"));
    recv_pattern(side, TAG, MEDIUM, 1);
    EXPECT_EQUAL(4 * SIZE + MEDIUM, counter_of(side, "staged_bytes"));
}

enum { AS_PUT = 1, OF_MESSAGE = 2 }; /* without AS_PUT, a request goes past the end of the memory */

static const mcax_btl_ops_t *smcuda_ops;

/* A request has been assembled in the btl's own buffer, which may be written. */
static mcax_status_t send_bad_request(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                                      size_t size)
{
    struct packet packet = packet_decode(header);
    const bool is_request = packet.type == PACKET_RELAY || packet.type == PACKET_RELAY_MESSAGE;
    if (is_request && (this_case->variant & AS_PUT))
        packet.detail = true;
    else if (is_request)
        memcpy((char *)data + sizeof(struct relay_request) + offsetof(mcax_span_t, remote), &(uint64_t){1}, WORD_SIZE);
    const mcax_btl_header_t altered = is_request ? packet_encode(packet) : *header;
    return smcuda_ops->send(endpoint, lane, &altered, data, size);
}

static void make_bad_request(struct side *side)
{
    static mcax_component_t component;
    static mcax_btl_ops_t ops;
    copy_plugin(side, &component, "mcax_btl_smcuda.so", "mcax_btl_smcuda_component");
    smcuda_ops = component.ops;
    ops = *smcuda_ops;
    ops.send = send_bad_request;
    component.ops = &ops;
    OK(mcax_add_component(&component));
    open_and_connect(side, NULL);
    const struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    mcax_remote_t *remote = attach_expecting_path(side, RELAYED);
    EXPECT_STATUS(MCAX_PEER_LOST, this_case->variant & OF_MESSAGE
                                      ? mcax_recv(side->mcax, side->peer, TAG, buffer->data, MEDIUM, NULL, NULL)
                                      : mcax_get(remote, 0, buffer->data, MEDIUM, NULL));
    EXPECT(strstr(mcax_last_error(), "breaks the protocol") && has_pattern(buffer, BLANK));
}

static void refuse_bad_request(struct side *side)
{
    use_primary_context();
    open_and_connect(side, NULL);
    side->memory = &pooled_memory;
    const struct buffer *buffer = publish_new_region(side, MEDIUM, MCAX_READ).buffer;
    if (this_case->variant & OF_MESSAGE)
        EXPECT_STATUS(MCAX_PEER_LOST, mcax_send(side->mcax, side->peer, TAG, buffer->data, MEDIUM, NULL));
    await_loss(side);
    EXPECT(has_pattern(buffer, TARGET_SEED));
}

/* ---- Driver faults ---- */

/* What the initiator calls for a relay buffer, and what the owner calls to import it. */
static const char *const relay_calls[] = {"cuDeviceGetAttribute",
                                          "cuMemGetAllocationGranularity",
                                          "cuMemCreate",
                                          "cuMemAddressReserve",
                                          "cuMemMap",
                                          "cuMemSetAccess",
                                          "cuMemRelease",
                                          "cuMemUnmap",
                                          "cuMemAddressFree",
                                          "cuMemExportToShareableHandle",
                                          "cuMemImportFromShareableHandle",
                                          "cuEventRecord"};

/* Returns whether a fault was injected in either process. `call` is as for mock_fail. */
static bool run_faulty_round(struct side *side, struct buffer *buffer, bool is_faulty, const char *call, uint64_t nth)
{
    const uint64_t objects = mock_count("objects"), faults = mock_count("faults");
    const struct resource_usage resources = count_resources();
    mcax_remote_t *remote = NULL;
    fill(buffer, is_lead(side) ? BLANK : TARGET_SEED);
    open_context(side, NULL);
    connect_sides(side);
    if (is_lead(side))
        remote = attach_expecting_path(side, RELAYED);
    else
        publish_region(side, buffer->data, MEDIUM, READ_WRITE);
    channel_barrier(side);
    mock_fail(call, is_faulty ? nth : 0, CUDA_ERROR_UNKNOWN);
    channel_barrier(side);

    /* Only a failure to classify the buffer fails the call. After any other, the host carries the bytes. */
    mcax_status_t status = remote ? mcax_get(remote, 0, buffer->data, MEDIUM, side->done) : MCAX_OK;
    EXPECT(status == MCAX_OK || !call);
    EXPECT_STATUS(status, await(side->done));
    channel_barrier(side);
    close_context(side);
    mock_fail(NULL, 0, CUDA_SUCCESS);
    EXPECT(status != MCAX_OK || has_pattern(buffer, TARGET_SEED));
    EXPECT_EQUAL(objects, mock_count("objects"));
    expect_no_more_than(resources);
    channel_send(side, mock_count("faults") > faults);
    return channel_recv(side) || mock_count("faults") > faults;
}

static void fail_relay_calls(struct side *side)
{
    require_mock();
    use_primary_context();
    if (is_lead(side))
        *side = start_peer(side, 0);
    struct buffer *buffer = buffer_of(side, is_lead(side) ? &device_memory : &pooled_memory, MEDIUM, BLANK);
    for (size_t i = 0; i < COUNT_OF(relay_calls); i++) {
        set_failure_note("%s", relay_calls[i]);
        const bool in_initiator = run_faulty_round(side, buffer, is_lead(side), relay_calls[i], 1);
        EXPECT(run_faulty_round(side, buffer, !is_lead(side), relay_calls[i], 1) || in_initiator);
    }
    for (int faulty = 0; faulty < 2 && is_full_run(); faulty++)
        for (uint64_t nth = 1; run_faulty_round(side, buffer, is_lead(side) == faulty, NULL, nth); nth++)
            set_failure_note("call %d", (int)nth + 1);
}

#define EVERY_OPERATION(name, kind)                                                                    \
    {                                                                                                  \
        name "_is_relayed", "No byte of any operation passes the host, however many slices it takes.", \
            relay_every_operation, relay_every_operation, 0, kind,                                     \
        {                                                                                              \
            SMALL_BUFFER                                                                               \
        }                                                                                              \
    }
#define OBSTACLE(name, obstacle)                                                                        \
    {                                                                                                   \
        "relay_yields_to_" name, "The bytes go through the host, and the log says why.", meet_obstacle, \
            own_behind_obstacle, BARE | NO_GPU_INIT, obstacle                                           \
    }
#define BAD_REQUEST(name, variant)                                                                                    \
    {                                                                                                                 \
        "relay_refuses_" name, "The owner copies nothing, and drops the peer.", make_bad_request, refuse_bad_request, \
            BARE, variant                                                                                             \
    }
#define IN_MID_TRANSFER(name, description, lead, peer)                             \
    {"relayed_get_" name, description, lead, peer, 0, BY_GET, {SMALL_BUFFER}},     \
        {"relayed_put_" name, description, lead, peer, 0, BY_PUT, {SMALL_BUFFER}}, \
    {                                                                              \
        "relayed_message_" name, description, lead, peer, 0, BY_MESSAGE,           \
        {                                                                          \
            SMALL_BUFFER                                                           \
        }                                                                          \
    }

const struct test_case relay_cases[] = {
    EVERY_OPERATION("managed_memory", 0),
    EVERY_OPERATION("pooled_memory", 1),
    EVERY_OPERATION("unexportable_vmm_memory", 2),
    EVERY_OPERATION("memory_without_descriptors", 3),
    {"relay_crosses_pid_namespaces", "Memory from cuMemAlloc is relayed, in both directions, where CUDA IPC fails.",
     reach_into_namespace, live_in_namespace, BARE | NO_GPU_INIT},
    {"relay_serves_two_gpus", "One slice with ranges on two of the owner's GPUs does not pass the host.",
     use_memory_on_two_gpus, own_memory_on_two_gpus},
    OBSTACLE("missing_peer_access", NO_PEER_ACCESS),
    OBSTACLE("full_gpu", NO_MEMORY),
    OBSTACLE("disabled_ipc", NO_IPC),
    OBSTACLE("host_buffer", HOST_BUFFER),
    {"relay_yields_on_one_gpu", "The path names the host for as long as any local GPU has to go through it.",
     fill_one_of_two_gpus, own_pooled_region},
    {"idle_relay_buffer_is_freed", "The peer closes its import first, and a later transfer gets a new buffer.",
     leave_buffer_idle, report_imports, FULL_ONLY},
    {"relayed_put_follows_stream", "It sends the bytes that the stream has written.", put_after_stream,
     own_pooled_region},
    IN_MID_TRANSFER("is_revoked", "A deregistration, or the send's abort, waits for the owner's copy.",
                    suffer_revocation, revoke_in_mid_transfer),
    IN_MID_TRANSFER("is_aborted", "The abort does not wait for a stopped owner, and other peers are still served.",
                    abort_in_mid_transfer, hold_until_told),
    IN_MID_TRANSFER("loses_owner", "It fails, and the relay buffer is freed.", outlive_owner, hold_until_told),
    IN_MID_TRANSFER("loses_initiator", "The owner gets its memory back once its copy has ended, and closes its import.",
                    outlive_initiator, stall_until_killed),
    {"relayed_send_ends_in_order",
     "A disconnect does not cut the connection for the sender's own slow copy.",
     see_orderly_end,
     disconnect_during_copy,
     FULL_ONLY,
     BY_MESSAGE,
     {SMALL_BUFFER}},
    {"relay_is_revoked_in_import", "The deregistration does not wait for the import, and no byte arrives after it.",
     put_until_revoked, revoke_during_import},
    {"relay_loses_peer_in_import", "The owner gets its memory back at once, and closes the import later.",
     revoke_during_import, put_until_revoked},
    {"relay_is_given_up_in_allocation",
     "Neither a cancel nor a disconnect waits for the buffer, and the close frees it.", give_up_during_allocation,
     connect_and_own, BARE},
    {"relay_outlasts_id_of_send", "A request that has waited for its import does not mistake a later send for its own.",
     abort_during_import, reuse_id_of_send},
    {"relay_needs_shareable_memory", "An accelerator without the optional operations stages through the host.",
     use_older_accelerator, own_and_send, BARE},
    BAD_REQUEST("get_past_region", 0),
    BAD_REQUEST("put_without_right", AS_PUT),
    BAD_REQUEST("get_past_message", OF_MESSAGE),
    BAD_REQUEST("put_into_message", OF_MESSAGE | AS_PUT),
    {"driver_fails_in_relay", "After any failed driver call the host carries the bytes, and nothing leaks.",
     fail_relay_calls, fail_relay_calls, BARE},
    {0},
};
