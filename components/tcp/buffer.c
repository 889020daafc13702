/* Buffers. An endpoint has one only while it holds bytes, so idle peers cost none, and the same few stay in cache. */
#include "tcp.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_SPARES = 16 };

/* The size of the spares: a full packet, and room for what may be ahead of it in the same buffer. */
static size_t usual_capacity(const struct module *module)
{
    return module->config.max_send_size + MAX_INLINE_SIZE;
}

struct buffer *buffer_take(struct endpoint *endpoint, size_t size)
{
    struct module *module = endpoint->module;
    struct buffer *buffer = module->spares;
    if (buffer && size <= buffer->capacity) {
        module->spares = buffer->next;
        module->spare_count--;
        buffer->start = buffer->end = 0;
        return buffer;
    }

    const size_t capacity = size > usual_capacity(module) ? size : usual_capacity(module);
    buffer = malloc(sizeof *buffer + capacity);
    if (!buffer) {
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a buffer of %zu bytes", capacity);
        endpoint_fail(endpoint);
        return NULL;
    }
    *buffer = (struct buffer){.capacity = capacity};
    count(module, COUNT_BUFFERS, 1);
    mcax_btl_tidy_later(endpoint->peer);
    return buffer;
}

static void free_buffer(struct module *module, struct buffer *buffer)
{
    count(module, COUNT_BUFFERS, -1);
    free(buffer);
}

void buffer_release(struct module *module, struct buffer *buffer)
{
    if (!buffer)
        return;
    if (module->spare_count == MAX_SPARES || buffer->capacity != usual_capacity(module)) {
        free_buffer(module, buffer);
        return;
    }
    LL_PREPEND(module->spares, buffer);
    module->spare_count++;
}

bool buffer_make_room(struct endpoint *endpoint, struct buffer **buffer, size_t size)
{
    struct buffer *old = *buffer;
    if (!old)
        return (*buffer = buffer_take(endpoint, size)) != NULL;
    if (size <= old->capacity - old->end)
        return true;

    const size_t used = old->end - old->start;
    struct buffer *fresh = size <= old->capacity - used ? old : buffer_take(endpoint, used + size);
    if (!fresh)
        return false;
    memmove(fresh->bytes, old->bytes + old->start, used);
    fresh->start = 0;
    fresh->end = used;
    if (fresh != old)
        buffer_release(endpoint->module, old);
    *buffer = fresh;
    return true;
}

void buffers_trim(struct module *module, size_t kept)
{
    buffer_release(module, module->reserved);
    module->reserved = NULL;
    for (; module->spares && module->spare_count > kept; module->spare_count--) {
        struct buffer *spare = module->spares;
        module->spares = spare->next;
        free_buffer(module, spare);
    }
}
