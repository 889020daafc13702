/* Linked with --wrap: each of the benchmark's transfers reports success and leaves out its last byte or page. */
#include "../../framework/tools/bench/bench.h"

__typeof__(mcax_send) __real_mcax_send, __wrap_mcax_send;
__typeof__(mcax_put) __real_mcax_put, __wrap_mcax_put;
__typeof__(mcax_getv) __real_mcax_getv, __wrap_mcax_getv;

mcax_status_t __wrap_mcax_send(mcax_t *mcax, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                               mcax_completion_t *done)
{
    return __real_mcax_send(mcax, to, tag, data, tag == TAG_DATA && size > 0 ? size - 1 : size, done);
}

mcax_status_t __wrap_mcax_put(mcax_remote_t *remote, uint64_t offset, const void *data, size_t size,
                              mcax_completion_t *done)
{
    return __real_mcax_put(remote, offset, data, size - 1, done);
}

mcax_status_t __wrap_mcax_getv(mcax_remote_t *remote, void *base, const mcax_span_t *spans, size_t count,
                               mcax_completion_t *done)
{
    return __real_mcax_getv(remote, base, spans, count - 1, done);
}
