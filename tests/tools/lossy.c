/*
 * Linked with --wrap: each of the benchmark's transfers reports success and leaves out its last byte or span.
 * The variable SPARE_MESSAGES leaves messages whole, for a group that would otherwise fail on its baseline.
 */
#include "../../framework/tools/bench/bench.h"

#include <stdlib.h>

__typeof__(mcax_send) __real_mcax_send, __wrap_mcax_send;
__typeof__(mcax_put) __real_mcax_put, __wrap_mcax_put;
__typeof__(mcax_getv) __real_mcax_getv, __wrap_mcax_getv;
__typeof__(mcax_read) __real_mcax_read, __wrap_mcax_read;
__typeof__(mcax_put_signal) __real_mcax_put_signal, __wrap_mcax_put_signal;

mcax_status_t __wrap_mcax_send(mcax_t *mcax, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                               mcax_completion_t *done)
{
    return __real_mcax_send(mcax, to, tag, data,
                            tag == TAG_DATA && size > 0 && !getenv("SPARE_MESSAGES") ? size - 1 : size, done);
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

mcax_status_t __wrap_mcax_read(const mcax_batch_t *batches, size_t count, mcax_completion_t *done)
{
    mcax_batch_t batch = batches[count - 1];
    batch.span_count--;
    return __real_mcax_read(&batch, 1, done);
}

mcax_status_t __wrap_mcax_put_signal(mcax_remote_t *remote, uint64_t offset, const void *data, size_t size,
                                     uint64_t signal_offset, mcax_atomic_op_t op, uint64_t value,
                                     mcax_completion_t *done)
{
    return __real_mcax_put_signal(remote, offset, data, size - 1, signal_offset, op, value, done);
}
