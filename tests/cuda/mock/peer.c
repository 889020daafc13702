/* Which GPUs can reach each other, which contexts have enabled that, and so which memory a context may address. */
#include "mock.h"

bool has_peer_access(int one, int other)
{
    const char *pairs = getenv("CUDA_DOUBLE_PEERS");
    return strstr(pairs ? pairs : "01,10,23,32", (char[]){(char)('0' + one), (char)('0' + other), '\0'}) != NULL;
}

/* Returns the slot of `context` that holds `id`, or NULL. A free slot holds 0. */
static unsigned long long *peer_slot(CUcontext context, unsigned long long id)
{
    for (size_t i = 0; i < MAX_PEERS; i++)
        if (context->peer_ids[i] == id)
            return &context->peer_ids[i];
    return NULL;
}

void peers_forget(CUcontext context)
{
    memset(context->peer_ids, 0, sizeof context->peer_ids);
    for (CUcontext other = contexts; other; other = other->next) {
        unsigned long long *slot = peer_slot(other, context->id);
        if (slot)
            *slot = 0;
    }
}

int physical_device_at(CUdeviceptr address)
{
    const struct allocation *memory = allocation_at(address);
    if (!memory || memory->kind == PINNED || memory->kind == REGISTERED)
        return ON_HOST;
    struct mapping_facts mapping;
    if (vmm_describe(address, &mapping))
        return mapping.physical;
    return memory->kind == IMPORTED ? memory->handle.physical : physical_device(memory->device);
}

bool context_may_access(CUcontext context, CUdeviceptr address)
{
    const struct allocation *memory = allocation_at(address);
    if (!memory)
        return false;
    switch (memory->kind) {
    case DEVICE:
        return memory->context == context || peer_slot(context, memory->context->id);
    case IMPORTED:
        return memory->context == context;
    case POOLED: /* peer access does not extend to pools */
        return memory->device == context->device;
    case RESERVED:
        return vmm_allows(address, context->device);
    case REGISTERED:
        return (memory->host_flags & CU_MEMHOSTREGISTER_DEVICEMAP) &&
               (memory->context == context || (memory->host_flags & CU_MEMHOSTREGISTER_PORTABLE));
    default:
        return true;
    }
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags)
{
    CALL(NEEDS_CONTEXT | WAITS);
    CUcontext context = current_context();
    REQUIRE(context_check(peer) == CUDA_SUCCESS && peer->id != 0 && peer != context, INVALID_CONTEXT);
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(peer->device != context->device &&
                has_peer_access(physical_device(context->device), physical_device(peer->device)),
            PEER_ACCESS_UNSUPPORTED);
    REQUIRE(!peer_slot(context, peer->id), PEER_ACCESS_ALREADY_ENABLED);
    unsigned long long *slot = peer_slot(context, 0);
    REQUIRE(slot, TOO_MANY_PEERS);
    *slot = peer->id;
    return CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext peer)
{
    CALL(NEEDS_CONTEXT | WAITS | RELEASES);
    REQUIRE(context_check(peer) == CUDA_SUCCESS && peer->id != 0, INVALID_CONTEXT);
    unsigned long long *slot = peer_slot(current_context(), peer->id);
    REQUIRE(slot, PEER_ACCESS_NOT_ENABLED);
    *slot = 0;
    return release_result();
}
