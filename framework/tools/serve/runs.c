/* Answers the requests for runs of files. It runs inside a callback, so it never waits for a fetch. */
#include "serve.h"

#include <stdlib.h>
#include <utlist.h>

/* A send may complete here a little after its fetch has received it and asked again, hence the margin. */
enum { MAX_BUFFERS_PER_PEER = 4 * MAX_COPIERS };

struct run_buffer {
    struct run_buffer *next;
    mcax_peer_t peer;
    mcax_completion_t *sent; /* freed with the context */
    char bytes[MAX_RUN_SIZE];
};

/* Returns NULL if memory is short, or if the peer keeps asking without receiving the answers. */
static struct run_buffer *take_buffer(struct run_buffer **buffers, mcax_t *mcax, mcax_peer_t peer)
{
    struct run_buffer *buffer;
    size_t held = 0;
    LL_FOREACH(*buffers, buffer) {
        if (mcax_wait(buffer->sent, 0) != MCAX_TIMEOUT)
            return buffer;
        held += buffer->peer == peer;
    }
    buffer = held < MAX_BUFFERS_PER_PEER ? malloc(sizeof *buffer) : NULL;
    if (!buffer || mcax_completion_create(mcax, &buffer->sent) != MCAX_OK) {
        free(buffer);
        return NULL;
    }
    LL_PREPEND(*buffers, buffer);
    return buffer;
}

void runs_answer(struct run_buffer **buffers, mcax_t *mcax, mcax_peer_t peer, struct source *source,
                 struct run_request request)
{
    const bool is_valid = request.size <= MAX_RUN_SIZE && request.copier < MAX_COPIERS;
    struct run_buffer *buffer = is_valid ? take_buffer(buffers, mcax, peer) : NULL;
    if (buffer) {
        buffer->peer = peer;
        const size_t size = source_read_run(source, request, buffer->bytes) ? request.size : 0;
        if (mcax_send(mcax, peer, TAG_RUN + request.copier, buffer->bytes, size, buffer->sent) == MCAX_OK)
            return;
    }
    mcax_disconnect(mcax, peer);
}

void runs_free(struct run_buffer *buffers)
{
    struct run_buffer *buffer, *next;
    LL_FOREACH_SAFE(buffers, buffer, next)
        free(buffer);
}
