/* Large blocks go between the application's memory and the sockets with no copy, whichever call moves them. */
#include "stripes.h"

#include <sys/mman.h>
#include <unistd.h>

#define SIZE (8 * MIB)

enum call { PUT, GET, PUTV, GETV, WRITE, READ, PUT_SIGNAL, MESSAGE, CALLS };

static bool is_outward(enum call call)
{
    return call != GET && call != GETV && call != READ;
}

/* The blocks of a list go in falling order, so that none can be merged with its neighbour. */
static void move_all(struct side *side, enum call call, mcax_remote_t *remote, struct buffer *buffer, size_t block)
{
    const size_t count = SIZE / block;
    mcax_span_t *spans = malloc(count * sizeof *spans);
    EXPECT(spans);
    for (size_t i = 0; i < count; i++)
        spans[i] = (mcax_span_t){SIZE - (i + 1) * block, SIZE - (i + 1) * block, block};
    mcax_batch_t batch = {NULL, remote, spans, .span_count = count};
    OK(mcax_register_ranges(side->mcax, &(mcax_range_t){buffer->data, SIZE}, 1, 0, &batch.local));

    if (call == PUT || call == GET)
        OK(call == PUT ? mcax_put(remote, 0, buffer->data, SIZE, NULL) : mcax_get(remote, 0, buffer->data, SIZE, NULL));
    else if (call == PUTV)
        OK(mcax_putv(remote, buffer->data, spans, count, NULL));
    else if (call == GETV)
        OK(mcax_getv(remote, buffer->data, spans, count, NULL));
    else if (call == WRITE || call == READ)
        OK((call == WRITE ? mcax_write : mcax_read)(&batch, 1, NULL));
    else if (call == PUT_SIGNAL)
        OK(mcax_put_signal(remote, 0, buffer->data, SIZE, SIZE, MCAX_ADD, 1, NULL));
    else
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, SIZE, NULL));
    OK(mcax_deregister(batch.local, patience_ms()));
    free(spans);
}

/* The case's variant is the size of a list's blocks. */
static void expect_copies(enum call call, uint64_t uncopied)
{
    const bool is_packed = this_case->variant < 2 * KIB && call >= PUTV && call <= READ;
    EXPECT_EQUAL(is_packed ? 0 : SIZE, uncopied);
}

static uint64_t uncopied_bytes(const struct side *side, bool is_sender)
{
    return counter_of(side, is_sender ? "btl_tcp_gathered_bytes" : "btl_tcp_placed_bytes");
}

static void initiate_each_call(struct side *side)
{
    open_stripes(side);
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, SIZE, BLANK);
    for (enum call call = PUT; call < CALLS; call++) {
        set_failure_note("call %d", call);
        const uint64_t before = uncopied_bytes(side, is_outward(call));
        fill(buffer, is_outward(call) ? call : BLANK);
        channel_barrier(side);
        move_all(side, call, remote, buffer, this_case->variant);
        channel_barrier(side);
        EXPECT(has_pattern(buffer, call));
        expect_copies(call, uncopied_bytes(side, is_outward(call)) - before);
    }
}

static void serve_each_call(struct side *side)
{
    open_stripes(side);
    struct buffer *buffer = publish_new_region(side, SIZE + sizeof(uint64_t), READ_WRITE).buffer;
    for (enum call call = PUT; call < CALLS; call++) {
        set_failure_note("call %d", call);
        const uint64_t before = uncopied_bytes(side, !is_outward(call));
        fill_part(buffer, 0, SIZE, is_outward(call) ? BLANK : call); /* the signal is the progress thread's to write */
        channel_barrier(side);
        if (call == MESSAGE)
            OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, SIZE, NULL, NULL));
        channel_barrier(side);
        EXPECT(part_has_pattern(buffer, 0, SIZE, call, 0));
        expect_copies(call, uncopied_bytes(side, !is_outward(call)) - before);
    }
}

/* ---- Memory that the kernel cannot read ---- */

static void send_from_shrunk_file(struct side *side)
{
    open_stripes(side);
    const int file = memfd_create("shrunk", MFD_CLOEXEC);
    EXPECT(ftruncate(file, SIZE) == 0);
    void *memory = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, file, 0);
    EXPECT(memory != MAP_FAILED && ftruncate(file, 0) == 0);
    channel_barrier(side);
    EXPECT_STATUS(MCAX_PEER_LOST, mcax_send(side->mcax, side->peer, TAG, memory, this_case->variant, NULL));
    EXPECT(strstr(mcax_last_error(), "a file that has shrunk"));
    munmap(memory, SIZE);
    close(file);
}

static void receive_in_vain(struct side *side)
{
    open_stripes(side);
    start_recv(side, TAG, SIZE);
    channel_barrier(side);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
}

const struct test_case zero_copy_cases[] = {
    {"pages_need_no_copy", "Every kind of transfer gathers and places all of its bytes, even in pages of 4 KiB.",
     initiate_each_call, serve_each_call, THREADED, .variant = 4096},
    {"small_blocks_are_packed", "Lists of small blocks are packed, and not gathered.", initiate_each_call,
     serve_each_call, FIRST_ONLY, .variant = 512},
    {"unreadable_memory_is_an_error", "Sending from a file that has shrunk fails with the cause, and kills nobody.",
     send_from_shrunk_file, receive_in_vain, .variant = SIZE, .settings = {"verbose=-1"}},
    {"unsent_last_packet_fails_its_send", "A send fails if its only packet was gathered and could not be sent.",
     send_from_shrunk_file, receive_in_vain, FIRST_ONLY, .variant = MIB, .settings = {"verbose=-1"}},
    {"unsent_inline_packet_fails_its_send", "An eager send fails if the kernel has refused its packet.",
     send_from_shrunk_file, receive_in_vain, FIRST_ONLY, .variant = 64 * KIB, .settings = {"verbose=-1"}},
    {0},
};
