/* Each call of the driver fails in turn, in one process, from mcax_open to mcax_close. */
#include "gpu.h"

enum { SIZE = 700 << 10, SPANS = 50 }; /* over one staging chunk */
enum { IN_HOLDER = 0, IN_OWNER = 1, STAGED = 2 };

static struct buffer *buffers[4];

static void expect_outcome(mcax_status_t status)
{
    EXPECT(status == MCAX_OK || strchr(mcax_last_error(), ' '));
    EXPECT(status != MCAX_TIMEOUT && status != MCAX_PEER_LOST);
}

/* Gives whether the receiver has the bytes. A send that never left is followed by an empty one, to end the receive. */
static bool pass_message(struct side *side, bool is_sender, struct buffer *buffer)
{
    if (is_sender) {
        expect_outcome(mcax_after_stream(side->done, NULL));
        mcax_send(side->mcax, side->peer, TAG, buffer->data, buffer->size, side->done);
        mcax_status_t status = await(side->done);
        expect_outcome(status);
        OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
        return false;
    }
    mcax_message_t message = {.size = 1};
    mcax_status_t status = mcax_recv(side->mcax, side->peer, TAG, buffer->data, buffer->size, &message, NULL);
    bool is_whole = status == MCAX_OK && message.size == buffer->size;
    expect_outcome(status);
    while (message.size != 0)
        EXPECT_EITHER(MCAX_OK, MCAX_TRUNCATED, mcax_recv(side->mcax, side->peer, TAG, NULL, 0, &message, NULL));
    return is_whole;
}

static void own(struct side *side, bool has_arrived[])
{
    mcax_region_t *region = NULL;
    expect_outcome(mcax_register(side->mcax, buffers[2]->data, SIZE, READ_WRITE, &region));
    tell_text(side, region ? mcax_region_key(region) : "");
    has_arrived[2] = hear(side);
    if (region)
        OK(mcax_deregister(region, patience_ms()));
}

static void hold(struct side *side, bool has_arrived[])
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    mcax_span_t spans[SPANS];
    for (uint64_t i = 0; i < SPANS; i++)
        spans[SPANS - 1 - i] = (mcax_span_t){i * (SIZE / SPANS), i * (SIZE / SPANS), SIZE / SPANS};
    hear_text(side, key);
    if (*key)
        OK(mcax_attach(side->mcax, key, &remote, NULL));
    mcax_status_t got = remote ? mcax_getv(remote, buffers[3]->data, spans, SPANS, NULL) : MCAX_INVALID;
    mcax_status_t put = remote ? mcax_put(remote, 0, buffers[2]->data, SIZE, NULL) : MCAX_INVALID;
    if (remote) {
        expect_outcome(got);
        expect_outcome(put);
    }
    has_arrived[3] = got == MCAX_OK;
    tell(side, put == MCAX_OK);
}

/* Returns whether the fault struck. The lead holds and sends; its peer owns and receives. */
static bool run_round(struct side *side, uint64_t nth)
{
    bool is_holder = is_lead(side), has_arrived[COUNT_OF(buffers)] = {false};
    bool is_faulty = is_holder == ((this_case->variant & IN_OWNER) == IN_HOLDER);
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        fill(buffers[i], is_holder ? (i < 3 ? HOLDERS : BLANK) : OWNERS);
    uint64_t objects = double_count("objects"), faults = double_count("faults");
    open_context(side, this_case->variant & STAGED ? "btl_smcuda_use_cuda_ipc=false" : NULL);
    connect_sides(side);

    double_fail(NULL, is_faulty ? nth : 0, CUDA_ERROR_UNKNOWN);
    has_arrived[0] = pass_message(side, is_holder, buffers[0]);
    has_arrived[1] = pass_message(side, is_holder, buffers[1]);
    (is_holder ? hold : own)(side, has_arrived);
    meet(side);
    close_context(side);
    double_fail(NULL, 0, CUDA_SUCCESS);

    tell(side, double_count("faults") > faults);
    bool has_struck = hear(side) || double_count("faults") > faults;
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        EXPECT(!has_arrived[i] || holds(buffers[i], is_holder ? OWNERS : HOLDERS));
        EXPECT(has_arrived[i] || has_struck || is_holder == (i < 3));
    }
    EXPECT_EQUAL(objects, double_count("objects"));
    return has_struck;
}

static void fail_each_call(struct side *side)
{
    need_double();
    CUcontext context = enter_primary();
    if (is_lead(side))
        *side = start_peer(side, 0);
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        buffers[i] = buffer_of(side, &plain_memory, i == 0 ? SMALL : SIZE, BLANK);

    uint64_t nth = 0;
    do {
        note("call %d", (int)++nth);
        CUcontext current = NULL;
        CU(cuCtxGetCurrent, &current);
        EXPECT(current == context);
    } while (run_round(side, nth));
    EXPECT(nth > 50);
}

#define FAULTS(name, variant)                                                                           \
    {                                                                                                   \
        "driver_fails_in_" name, "Whichever call fails, there is an error or a fallback, and no leak.", \
            fail_each_call, fail_each_call, BARE, variant                                               \
    }

const struct behaviour fault_cases[] = {
    FAULTS("holder", IN_HOLDER),
    FAULTS("owner", IN_OWNER),
    FAULTS("staging_holder", STAGED | IN_HOLDER),
    FAULTS("staging_owner", STAGED | IN_OWNER),
    {0},
};
