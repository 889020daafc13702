/*
 * Linked with --wrap: each of the benchmark's transfers reports success and leaves out its last byte or span.
 * The variable SPARE_MESSAGES leaves messages whole, for a group that would otherwise fail on its baseline.
 *
 * `serve` and `fetch` lose nothing, and get two hooks. The file that SHRINK names is emptied before each large get or
 * GPU copy, and the file that COUNTERS names receives the library's counters when the context is closed.
 */
#include "../../framework/tools/bench/bench.h"

#include <inttypes.h>
#include <mcax/accelerator.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

__typeof__(mcax_send) __real_mcax_send, __wrap_mcax_send;
__typeof__(mcax_put) __real_mcax_put, __wrap_mcax_put;
__typeof__(mcax_getv) __real_mcax_getv, __wrap_mcax_getv;
__typeof__(mcax_read) __real_mcax_read, __wrap_mcax_read;
__typeof__(mcax_put_signal) __real_mcax_put_signal, __wrap_mcax_put_signal;
__typeof__(mcax_get) __real_mcax_get, __wrap_mcax_get;
__typeof__(mcax_gpu_copy) __real_mcax_gpu_copy, __wrap_mcax_gpu_copy;
__typeof__(mcax_close) __real_mcax_close, __wrap_mcax_close;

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

static void shrink_before_copy(size_t size)
{
    const char *path = size >= 64 << 10 ? getenv("SHRINK") : NULL;
    if (path && truncate(path, 0) < 0)
        abort();
}

mcax_status_t __wrap_mcax_get(mcax_remote_t *remote, uint64_t offset, void *data, size_t size, mcax_completion_t *done)
{
    shrink_before_copy(size);
    return __real_mcax_get(remote, offset, data, size, done);
}

mcax_status_t __wrap_mcax_gpu_copy(mcax_t *mcax, void *to, const void *from, const mcax_span_t *spans, size_t count)
{
    shrink_before_copy(spans->size);
    return __real_mcax_gpu_copy(mcax, to, from, spans, count);
}

mcax_status_t __wrap_mcax_close(mcax_t *mcax, int timeout_ms)
{
    const char *path = getenv("COUNTERS");
    FILE *file = mcax && path ? fopen(path, "w") : NULL;
    const mcax_counter_info_t *counter;
    uint64_t value;
    for (size_t i = 0; file && (counter = mcax_counter_info(mcax, i)); i++)
        if (mcax_get_counter(mcax, counter->name, &value) == MCAX_OK)
            fprintf(file, "%s %" PRIu64 "\n", counter->name, value);
    if (file)
        fclose(file);
    return __real_mcax_close(mcax, timeout_ms);
}
