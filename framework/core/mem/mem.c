/* Setting up and freeing this folder's part of the context. */
#include "core/mem/mem.h"

#include "core/mem/gpu_channel.h"
#include "core/mem/gpu_chunk.h"
#include "core/mem/gpu_pin.h"
#include "core/mem/gpu_relay.h"
#include "core/mem/heap.h"
#include "core/mem/host_kind.h"
#include "core/mem/known_memory.h"

#include <stdlib.h>

void mem_init(mcax_t *mcax)
{
    heap_space_init(&mem_of(mcax)->heap.space);
    pthread_mutex_init(&mem_of(mcax)->known.mutex, NULL);
    gpu_pins_init(mcax);
    host_kinds_open(mcax);
    atomic_fetch_add(&known_memory_epoch, 1); /* a forked child has its parent's cache, but not its mcax_alloc blocks */
}

void mem_destroy(mcax_t *mcax)
{
    chunks_destroy(mcax);
    free(mem_of(mcax)->staging.error);
    relay_buffers_destroy(mcax);
    free(mem_of(mcax)->spare_transfer);
    heap_destroy(mcax);
    gpu_pins_destroy(mcax);
    gpu_channels_destroy(mcax);
    host_kinds_close(mcax);
    pthread_mutex_destroy(&mem_of(mcax)->known.mutex);
}
