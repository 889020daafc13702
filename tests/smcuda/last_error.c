/*
 * mcax_last_error changes only when one of the application's calls fails. A btl calls mcax_fail inside calls that
 * succeed too: to decline something, or to report a lost peer while the thread polls for another reason. Here the real
 * smcuda plugin is wrapped so that its operations do that every time.
 */
#include "wrap.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { TAG = 7, LARGE_SIZE = 1 << 20 };

/* ---- The wrapped plugin ---- */

enum operation { SEND, PROGRESS, ARM, EXPOSE, ATTACH, TRANSFER, DETACH, FORGET, OPERATIONS };

/* Only the test's own thread counts: the progress thread has a last error of its own, which nobody reads. */
static _Thread_local unsigned failures[OPERATIONS];
static _Thread_local mcax_btl_peer_t *peer_to_fail;
static _Atomic(mcax_btl_peer_t *) leader;
static _Atomic(void *) leader_module;

/* A btl must be able to read its own message back, to build a longer one from it. */
static void fail_in_passing(enum operation operation)
{
    failures[operation]++;
    mcax_fail(MCAX_SYSTEM, "the btl's own affair");
    if (strcmp(mcax_last_error(), "the btl's own affair") != 0)
        abort();
}

static mcax_status_t recording_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                                       mcax_btl_connection_t *connection)
{
    if (info->is_leader) {
        leader = peer;
        leader_module = module;
    }
    return real_ops->connect(module, peer, info, connection);
}

static mcax_status_t noisy_send(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                                size_t size)
{
    fail_in_passing(SEND);
    return real_ops->send(endpoint, lane, header, data, size);
}

/* Reports a broken connection from inside a poll, as ucx does. */
static bool noisy_progress(void *module)
{
    fail_in_passing(PROGRESS);
    if (peer_to_fail && module == leader_module) {
        mcax_fail(MCAX_SYSTEM, "the cable is cut");
        mcax_btl_failed(peer_to_fail);
        peer_to_fail = NULL;
    }
    return real_ops->progress(module);
}

static mcax_status_t noisy_arm(void *module, mcax_btl_wake_t wake, int *fd)
{
    fail_in_passing(ARM);
    return real_ops->arm(module, wake, fd);
}

static mcax_status_t noisy_expose(void *endpoint, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size,
                                  void **exposure)
{
    fail_in_passing(EXPOSE);
    return real_ops->expose(endpoint, memory, rkey, rkey_size, exposure);
}

static mcax_status_t noisy_attach(void *endpoint, const void *rkey, size_t rkey_size, size_t size,
                                  mcax_btl_attachment_t *attachment)
{
    fail_in_passing(ATTACH);
    return real_ops->attach(endpoint, rkey, rkey_size, size, attachment);
}

static mcax_status_t declining_transfer(void *endpoint, void *handle, mcax_transfer_t *transfer)
{
    (void)endpoint, (void)handle, (void)transfer;
    fail_in_passing(TRANSFER);
    return MCAX_UNSUPPORTED;
}

static void noisy_detach(void *endpoint, void *handle)
{
    fail_in_passing(DETACH);
    real_ops->detach(endpoint, handle);
}

static void noisy_forget(void *module, const mcax_segment_t *segment)
{
    fail_in_passing(FORGET);
    real_ops->forget(module, segment);
}

static void add_noisy_smcuda(void)
{
    mcax_btl_ops_t *ops = wrap_smcuda();
    ops->connect = recording_connect;
    ops->send = noisy_send;
    ops->progress = noisy_progress;
    ops->arm = noisy_arm;
    ops->expose = noisy_expose;
    ops->attach = noisy_attach;
    ops->transfer = declining_transfer;
    ops->detach = noisy_detach;
    ops->forget = noisy_forget;
}

/* ---- The test ---- */

#define EARLIER "the application's earlier failure"

/* The call succeeds, and leaves the earlier message. */
#define KEEPS_ERROR(call)                             \
    do {                                              \
        OK(call);                                     \
        ck_assert_str_eq(mcax_last_error(), EARLIER); \
    } while (0)

/* A rendezvous. The receive is posted after the RTS has come, so this thread unpacks the rkey itself. */
static void send_large_message(mcax_t *a, mcax_peer_t a_to_b, mcax_t *b, char *buffer)
{
    void *source;
    mcax_completion_t *sent;
    KEEPS_ERROR(mcax_alloc(a, LARGE_SIZE, &source));
    memset(source, 'm', LARGE_SIZE);
    KEEPS_ERROR(mcax_completion_create(a, &sent));
    KEEPS_ERROR(mcax_send(a, a_to_b, TAG, source, LARGE_SIZE, sent));
    KEEPS_ERROR(mcax_probe(b, MCAX_ANY_PEER, TAG, NULL, MCAX_FOREVER));
    KEEPS_ERROR(mcax_recv(b, MCAX_ANY_PEER, TAG, buffer, LARGE_SIZE, NULL, NULL));
    KEEPS_ERROR(mcax_wait(sent, MCAX_FOREVER));
    ck_assert(memcmp(buffer, source, LARGE_SIZE) == 0);
    KEEPS_ERROR(mcax_free(a, source));
}

static void get_large_block(mcax_t *a, mcax_t *b, char *buffer)
{
    void *pool;
    mcax_region_t *region;
    mcax_remote_t *remote;
    KEEPS_ERROR(mcax_alloc(b, LARGE_SIZE, &pool));
    memset(pool, 'g', LARGE_SIZE);
    KEEPS_ERROR(mcax_register(b, pool, LARGE_SIZE, MCAX_READ, &region));
    KEEPS_ERROR(mcax_attach(a, mcax_region_key(region), &remote, NULL));
    KEEPS_ERROR(mcax_get(remote, 0, buffer, LARGE_SIZE, NULL));
    ck_assert(memcmp(buffer, pool, LARGE_SIZE) == 0);
    mcax_detach(remote);
    KEEPS_ERROR(mcax_deregister(region, MCAX_FOREVER));
}

START_TEST(successful_calls_keep_the_last_error)
{
    static char buffer[LARGE_SIZE];
    const char *settings[] = {"btl=smcuda", NULL};
    add_noisy_smcuda();
    mcax_fail(MCAX_INVALID, EARLIER);

    mcax_t *contexts[2];
    mcax_peer_t peers[2];
    KEEPS_ERROR(mcax_open(settings, &contexts[0]));
    KEEPS_ERROR(mcax_open(settings, &contexts[1]));
    KEEPS_ERROR(mcax_connect(contexts[0], mcax_address(contexts[1]), &peers[0], NULL));
    KEEPS_ERROR(mcax_connect(contexts[1], mcax_address(contexts[0]), &peers[1], NULL));
    send_large_message(contexts[0], peers[0], contexts[1], buffer);
    get_large_block(contexts[0], contexts[1], buffer);
    for (int fd; failures[ARM] == 0;) {
        if (mcax_arm(contexts[0], &fd) == MCAX_BUSY)
            mcax_fail(MCAX_INVALID, EARLIER);
        ck_assert_str_eq(mcax_last_error(), EARLIER);
    }
    for (enum operation operation = 0; operation < OPERATIONS; operation++)
        ck_assert_msg(failures[operation] > 0, "operation %d never ran on this thread", operation);

    /* A message from the context to itself succeeds, although the connection breaks while it polls. */
    peer_to_fail = leader;
    size_t broken = 0;
    for (size_t round = 0; peer_to_fail; round++) {
        mcax_peer_t self;
        broken = round % 2;
        KEEPS_ERROR(mcax_connect(contexts[broken], mcax_address(contexts[broken]), &self, NULL));
        for (int i = 0; i < 100 && peer_to_fail; i++) {
            KEEPS_ERROR(mcax_send(contexts[broken], self, TAG, "x", 1, NULL));
            KEEPS_ERROR(mcax_recv(contexts[broken], self, TAG, buffer, 1, NULL, NULL));
        }
    }

    /* A call that does fail gets a message of its own. */
    ck_assert_int_eq(mcax_send(contexts[broken], peers[broken], TAG, "x", 1, NULL), MCAX_PEER_LOST);
    ck_assert_msg(strstr(mcax_last_error(), "the cable is cut") || strstr(mcax_last_error(), "connect again"), "%s",
                  mcax_last_error());
    mcax_fail(MCAX_INVALID, EARLIER);
    KEEPS_ERROR(mcax_close(contexts[0], MCAX_FOREVER));
    KEEPS_ERROR(mcax_close(contexts[1], MCAX_FOREVER));
}
END_TEST

int main(void)
{
    return run_test("last_error", successful_calls_keep_the_last_error);
}
