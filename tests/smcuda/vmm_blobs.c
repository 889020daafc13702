/*
 * smcuda's blobs about VMM memory, from a peer that sends wrong ones. A request for memory that was never exposed is
 * refused, and anything that is malformed or was not asked for ends the connection.
 */
#include "../../components/smcuda/layout.h"
#include "wrap.h"

#include <string.h>

enum { TAG = 7, PATIENCE_MS = 30000 };

static const struct wrong_blob {
    struct vmm_request start; /* zeroes follow, up to `size` */
    size_t size;
    bool is_fatal;
} wrong_blobs[] = {
    {{LAYOUT_VERSION, BLOB_VMM_REQUEST, MCAX_GPU_ID_VMM, 0, 1}, sizeof(struct vmm_request), false},
    {{LAYOUT_VERSION, BLOB_VMM_REQUEST, MCAX_GPU_ID_VMM, 0, 0}, sizeof(struct vmm_request), true},
    {{LAYOUT_VERSION, BLOB_VMM_REQUEST, MCAX_GPU_ID_VMM, 0, VMM_WINDOW + 1}, sizeof(struct vmm_request), true},
    {{LAYOUT_VERSION, BLOB_VMM_REQUEST, MCAX_GPU_ID_VMM, 0, 1}, sizeof(struct vmm_request) - 1, true},
    {{LAYOUT_VERSION, BLOB_VMM_MAPPING, 1, 1, 1}, sizeof(struct vmm_mapping), true},
    {{LAYOUT_VERSION, BLOB_VMM_WINDOW_END, 0, 0, 0}, sizeof(struct vmm_window_end), true},
};

static _Atomic(mcax_btl_peer_t *) leader;
static _Atomic(void *) leader_endpoint;
static _Thread_local const struct wrong_blob *unsent;
static atomic_uint refusals;

static mcax_status_t recording_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                                       mcax_btl_connection_t *connection)
{
    const mcax_status_t status = real_ops->connect(module, peer, info, connection);
    if (info->is_leader) {
        leader = peer;
        leader_endpoint = connection->endpoint;
    }
    return status;
}

static mcax_status_t send_with_blob(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                                    size_t size)
{
    if (unsent && endpoint == leader_endpoint) {
        char bytes[sizeof(struct vmm_window_end)] = {0};
        memcpy(bytes, &unsent->start, sizeof unsent->start);
        OK(mcax_btl_send_blob(leader, bytes, unsent->size, -1));
        unsent = NULL;
    }
    return real_ops->send(endpoint, lane, header, data, size);
}

/* The leader's own smcuda has asked for nothing, so it must not see the answer. */
static void intercept_refusal(void *endpoint, const void *data, size_t size, int fd)
{
    const struct vmm_window_end *end = data;
    if (endpoint == leader_endpoint && size == sizeof *end)
        refusals += end->type == BLOB_VMM_WINDOW_END && strstr(end->error, "withdrawn");
    else
        real_ops->blob(endpoint, data, size, fd);
}

static void send_wrong_blob(const struct wrong_blob *blob)
{
    const char *settings[] = {"btl=smcuda", "verbose=-1", NULL};
    mcax_t *contexts[2];
    mcax_peer_t peers[2];
    mcax_message_t message;
    OK(mcax_open(settings, &contexts[0]));
    OK(mcax_open(settings, &contexts[1]));
    OK(mcax_connect(contexts[0], mcax_address(contexts[1]), &peers[0], NULL));
    OK(mcax_connect(contexts[1], mcax_address(contexts[0]), &peers[1], NULL));
    unsent = blob;
    for (size_t i = 0; i < 2 && unsent; i++)
        OK(mcax_send(contexts[i], peers[i], TAG, NULL, 0, NULL));
    ck_assert_ptr_null(unsent);

    if (blob->is_fatal) {
        ck_assert_int_eq(mcax_probe(contexts[0], peers[0], TAG + 1, &message, PATIENCE_MS), MCAX_PEER_LOST);
        ck_assert_msg(strstr(mcax_last_error(), "out of order or invalid"), "%s", mcax_last_error());
    } else {
        while (refusals == 0)
            ck_assert_int_eq(mcax_probe(contexts[0], peers[0], TAG + 1, &message, 1), MCAX_TIMEOUT);
    }
    OK(mcax_close(contexts[0], MCAX_FOREVER));
    OK(mcax_close(contexts[1], MCAX_FOREVER));
}

START_TEST(wrong_blobs_are_refused)
{
    mcax_btl_ops_t *ops = wrap_smcuda();
    ops->connect = recording_connect;
    ops->send = send_with_blob;
    ops->blob = intercept_refusal;
    for (size_t i = 0; i < sizeof wrong_blobs / sizeof *wrong_blobs; i++)
        send_wrong_blob(&wrong_blobs[i]);
}
END_TEST

int main(void)
{
    return run_test("vmm_blobs", wrong_blobs_are_refused);
}
