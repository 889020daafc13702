/* Which buffers mcax asks the driver about. A query costs more than a small message, so known memory needs none. */
#include "gpu.h"

#include <dlfcn.h>
#include <mcax/btl.h>
#include <sys/mman.h>

#define QUERY "cuPointerGetAttributes"

enum { SIZE = 4096 };

/* Checks how many more calls of the mock's `symbol` the statement causes. */
#define EXPECT_CALLS(count, symbol, statement)                  \
    do {                                                        \
        const uint64_t calls_before = mock_count(symbol);       \
        statement;                                              \
        EXPECT_EQUAL(count, mock_count(symbol) - calls_before); \
    } while (0)

/* The peer's regions: one from mcax_alloc, which is mapped, and one from malloc, which is not. */
static mcax_remote_t *mapped, *unmapped;

/* ---- Steps ---- */

/* It echoes messages until an empty one comes. */
static void serve(struct side *side)
{
    char data[SIZE];
    publish_region(side, library_memory.allocate(side->mcax, SIZE), SIZE, READ_WRITE);
    publish_region(side, buffer_of(side, &malloc_memory, SIZE, BLANK)->data, SIZE, READ_WRITE);
    for (mcax_message_t message;;) {
        OK(mcax_recv(side->mcax, side->peer, TAG, data, sizeof data, &message, NULL));
        if (message.size == 0)
            return;
        OK(mcax_send(side->mcax, side->peer, TAG, data, message.size, NULL));
    }
}

static void attach_regions(struct side *side)
{
    require_mock();
    mapped = attach_expecting_path(side, "smcuda:mapped");
    unmapped = attach_expecting_path(side, NULL);
}

static void stop_server(struct side *side)
{
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
}

static mcax_region_t *register_buffer(struct side *side, void *data)
{
    mcax_region_t *region = NULL;
    OK(mcax_register(side->mcax, data, SIZE, READ_WRITE, &region));
    return region;
}

/* Makes each kind of call on SIZE bytes at `data`, and expects `count` calls of `symbol` from each. */
static void use_buffer(struct side *side, char *data, const char *symbol, unsigned count)
{
    const mcax_span_t spans[] = {{0, 0, 8}, {64, 128, 100}};
    for (size_t size = 8; size <= 800; size *= 100) {
        set_failure_note("%zu bytes", size);
        EXPECT_CALLS(count, symbol, OK(mcax_send(side->mcax, side->peer, TAG, data, size, NULL)));
        EXPECT_CALLS(count, symbol, OK(mcax_recv(side->mcax, side->peer, TAG, data, size, NULL, NULL)));
        EXPECT_CALLS(count, symbol,
                     OK(final_status(mcax_notify(side->mcax, side->peer, TAG, data, size, side->done), side->done)));
        EXPECT_CALLS(
            count, symbol,
            OK(final_status(mcax_recv(side->mcax, side->peer, TAG, data, size, NULL, side->done), side->done)));
        for (int i = 0; i < 2; i++) {
            mcax_remote_t *remote = i == 0 ? mapped : unmapped;
            EXPECT_CALLS(count, symbol, OK(mcax_put(remote, 0, data, size, NULL)));
            EXPECT_CALLS(count, symbol, OK(mcax_get(remote, 0, data, size, NULL)));
            EXPECT_CALLS(count, symbol, OK(mcax_putv(remote, data, spans, COUNT_OF(spans), NULL)));
            EXPECT_CALLS(count, symbol, OK(mcax_getv(remote, data, spans, COUNT_OF(spans), NULL)));
        }
    }
    EXPECT_CALLS(count, symbol, OK(mcax_deregister(register_buffer(side, data), patience_ms())));
}

/* ---- Known and unknown memory ---- */

static void use_stack(struct side *side)
{
    char data[SIZE] = {0};
    use_buffer(side, data, "calls", 0);
}

static void use_known_host_memory(struct side *side)
{
    char *block = library_memory.allocate(side->mcax, 2 * SIZE);
    use_buffer(side, block + SIZE, "calls", 0);
    library_memory.release(side->mcax, block);

    char *data = buffer_of(side, &malloc_memory, SIZE, BLANK)->data;
    mcax_region_t *region = register_buffer(side, data);
    use_buffer(side, data, "calls", 0);
    OK(mcax_deregister(region, patience_ms()));
    use_stack(side);
}

static void use_known_memory_in_two_threads(struct side *side)
{
    attach_regions(side);
    use_known_host_memory(side);
    in_threads(side, 1, use_known_host_memory);
    stop_server(side);
}

/* There are more regions than a thread caches. */
static void move_words_between_regions(struct side *side)
{
    char *buffers[20];
    attach_regions(side);
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        buffers[i] = buffer_of(side, &malloc_memory, SIZE, i)->data;
        register_buffer(side, buffers[i]);
    }
    for (size_t i = 0; i < 10 * COUNT_OF(buffers); i++) {
        char *data = buffers[i % COUNT_OF(buffers)];
        EXPECT_CALLS(0, "calls", OK(mcax_put(mapped, 0, data, 8, NULL)));
        EXPECT_CALLS(0, "calls", OK(mcax_get(mapped, 0, data + SIZE - 8, 8, NULL)));
        EXPECT(memcmp(data, data + SIZE - 8, 8) == 0);
    }
    stop_server(side);
}

static void use_unknown_memory(struct side *side)
{
    attach_regions(side);
    use_buffer(side, buffer_of(side, &malloc_memory, SIZE, BLANK)->data, QUERY, 1);
    stop_server(side);
}

static void use_gpu_region(struct side *side)
{
    attach_regions(side);
    char *data = buffer_new(side, SIZE, BLANK)->data;
    mcax_region_t *region = register_buffer(side, data);
    use_buffer(side, data, QUERY, 0);
    OK(mcax_deregister(region, patience_ms()));
    use_buffer(side, data, QUERY, 1);
    stop_server(side);
}

/* ---- Forgetting ---- */

enum { DEREGISTER, FREE };

static char *changing;
static pthread_barrier_t change;

/* A put of a word takes the shortest way, which trusts the thread's cache. */
static void use_host_address(void)
{
    for (int i = 0; i < 2; i++)
        EXPECT_CALLS(0, QUERY, OK(mcax_put(mapped, 0, changing, 8, NULL)));
}

static void use_changed_address(void)
{
    uint64_t word = 0;
    EXPECT_CALLS(1, QUERY, OK(mcax_put(mapped, 0, changing, 8, NULL)));
    OK(mcax_get(mapped, 0, &word, 8, NULL));
    EXPECT_EQUAL(0x5a5a5a5a5a5a5a5a, word);
}

static void use_before_and_after_change(struct side *side)
{
    (void)side;
    use_host_address();
    pthread_barrier_wait(&change);
    pthread_barrier_wait(&change);
    use_changed_address();
}

/* The mock reuses a freed device address at once. Meanwhile its page can serve as host memory. */
static char *borrow_device_address(struct side *side)
{
    char *address = device_memory.allocate(side->mcax, 2 * MIB);
    device_memory.release(side->mcax, address);
    EXPECT(mprotect(address, SIZE, PROT_READ | PROT_WRITE) == 0);
    return address;
}

static void turn_region_into_gpu_memory(struct side *side, mcax_region_t *region)
{
    uint64_t word = 0x5a5a5a5a5a5a5a5a;
    OK(mcax_deregister(region, patience_ms()));
    EXPECT(mprotect(changing, SIZE, PROT_NONE) == 0);
    EXPECT(device_memory.allocate(side->mcax, 2 * MIB) == changing);
    device_memory.copy(changing, &word, sizeof word);
}

static void turn_block_into_other_memory(struct side *side)
{
    OK(mcax_free(side->mcax, changing));
    EXPECT(mmap(changing, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) ==
           changing);
    memset(changing, 0x5a, SIZE);
}

/* Two threads have the range in their caches when one of them ends it. */
static void change_known_address(struct side *side)
{
    struct threads other;
    attach_regions(side);
    use_primary_context();
    const bool is_region = this_case->variant == DEREGISTER;
    changing = is_region ? borrow_device_address(side) : library_memory.allocate(side->mcax, 4 * MIB);
    mcax_region_t *region = is_region ? register_buffer(side, changing) : NULL;
    use_host_address();
    EXPECT(pthread_barrier_init(&change, NULL, 2) == 0);
    start_threads(&other, side, 1, use_before_and_after_change);
    pthread_barrier_wait(&change);
    if (is_region)
        turn_region_into_gpu_memory(side, region);
    else
        turn_block_into_other_memory(side);
    use_changed_address();
    pthread_barrier_wait(&change);
    join_threads(&other);
    stop_server(side);
}

/* ---- The inline receive ---- */

static const mcax_btl_ops_t *real_ops;
static unsigned inline_attempts;

static ptrdiff_t count_recv_inline(void *endpoint, uint64_t first, uint64_t second, void *data, size_t capacity)
{
    inline_attempts++;
    return real_ops->take(endpoint, first, second, data, capacity);
}

/* Adds a copy of the smcuda plugin that the open context has loaded. Later contexts prefer it. */
static void wrap_smcuda(struct side *side)
{
    static mcax_btl_ops_t ops;
    static mcax_component_t component;
    const mcax_component_info_t *info;
    for (size_t i = 0; (info = mcax_component_info(side->mcax, i)) && strcmp(info->name, "smcuda") != 0;)
        i++;
    void *plugin = info ? dlopen(info->file, RTLD_NOW) : NULL;
    const mcax_component_t *real = plugin ? dlsym(plugin, "mcax_btl_smcuda_component") : NULL;
    EXPECT(real);
    real_ops = real->ops;
    ops = *real_ops;
    ops.take = count_recv_inline;
    component = *real;
    component.ops = &ops;
    OK(mcax_add_component(&component));
}

/* A receive goes inline only if the peer's last message had its tag, and nothing is queued. So it takes a few tries. */
static void ping_until_inline(struct side *side, char *data)
{
    inline_attempts = 0;
    for (int i = 0; i < 1000 && inline_attempts == 0; i++) {
        OK(mcax_send(side->mcax, side->peer, TAG, data, 8, NULL));
        OK(mcax_recv(side->mcax, side->peer, TAG, data, 8, NULL, NULL));
    }
    EXPECT(inline_attempts > 0);
}

static void receive_inline(struct side *side)
{
    char on_stack[8] = {0};
    open_context(side, NULL);
    wrap_smcuda(side);
    close_context(side);
    open_and_connect(side, "accelerator=cuda");
    attach_regions(side);
    ping_until_inline(side, on_stack);
    ping_until_inline(side, buffer_of(side, &malloc_memory, 8, BLANK)->data);
    stop_server(side);
}

static void connect_and_serve(struct side *side)
{
    open_and_connect(side, NULL);
    serve(side);
}

const struct test_case query_cases[] = {
    {"words_of_regions_need_no_driver", "8-byte puts and gets between registered host buffers make no driver call.",
     move_words_between_regions, serve},
    {"known_host_memory_needs_no_driver",
     "No call on mcax_alloc memory, a host region or the caller's stack calls the driver.",
     use_known_memory_in_two_threads, serve, THREADED},
    {"gpu_region_needs_no_query", "The driver is not asked about GPU memory while that is registered.", use_gpu_region,
     serve},
    {"other_memory_needs_one_query", "Each call on other memory asks the driver exactly once.", use_unknown_memory,
     serve},
    {"deregistered_address_may_become_gpu_memory", "After mcax_deregister, every thread asks about the address again.",
     change_known_address, serve, THREADED, DEREGISTER},
    {"freed_address_is_asked_about_again", "After mcax_free, every thread asks about the address again.",
     change_known_address, serve, THREADED, FREE},
    {"receive_is_inline_with_accelerator",
     "A blocking receive into host memory uses the btl's inline receive, even with an accelerator.", receive_inline,
     connect_and_serve, BARE},
    {0},
};
