/*
 * Memory for the path ucx:rma. The target registers a range with UCX and packs its rkey. The initiator keeps that
 * packed rkey in a `struct remote`, and each lane unpacks it on first use.
 */
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

/* A smaller rendezvous message in host memory goes in packets, which costs less than registering its buffer. */
enum { MIN_RMA_MESSAGE_SIZE = 1 << 20 };

/*
 * A range that is registered with UCX for one peer. Regions with the same range share the registration. Different peers
 * never do, so that destroying it cuts off one unresponsive peer and no other.
 */
struct registration {
    struct range {
        void *base;
        size_t size;
    } range;
    ucp_mem_h handle;
    void *packed_rkey;
    size_t packed_size, references;
    UT_hash_handle hh;
};

static void destroy_registration(const struct pool *pool, struct registration *registration)
{
    if (registration->packed_rkey)
        ucp.rkey_buffer_release(registration->packed_rkey);
    if (registration->handle)
        ucp.mem_unmap(pool->context, registration->handle);
    free(registration);
}

static struct registration *add_registration(struct endpoint *endpoint, struct range range, bool is_gpu)
{
    const struct pool *pool = endpoint->pool;
    const ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      (is_gpu ? 0 : UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE),
        .address = range.base,
        .length = range.size,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    struct registration *registration = calloc(1, sizeof *registration);
    ucs_status_t result = registration ? ucp.mem_map(pool->context, &params, &registration->handle) : UCS_ERR_NO_MEMORY;
    if (result == UCS_OK)
        result =
            ucp.rkey_pack(pool->context, registration->handle, &registration->packed_rkey, &registration->packed_size);
    if (result == UCS_OK && registration->packed_size > MCAX_BTL_MAX_TICKET - 2 * sizeof(uint64_t))
        result = UCS_ERR_EXCEEDS_LIMIT;
    if (result == UCS_OK) {
        registration->range = range;
        HASH_ADD(hh, endpoint->registrations, range, sizeof range, registration);
        if (registration->hh.tbl)
            return registration;
    }
    ucx_check(result == UCS_OK ? UCS_ERR_NO_MEMORY : result, "cannot register the memory with UCX; see `ulimit -l`");
    mcax_log(pool->module->instance, MCAX_LOG_INFO, "not using the path ucx:rma for this memory: %s",
             mcax_last_error());
    if (registration)
        destroy_registration(pool, registration);
    return NULL;
}

/* Writes the packed rkey that the peer's ucx_unpack receives: the range's 64-bit address, then UCX's own rkey. */
mcax_status_t ucx_register_and_pack(void *opaque, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size,
                                    void **memory_handle)
{
    struct endpoint *endpoint = opaque;
    if (!endpoint->uses_native_rma || (memory->is_message && !memory->gpu && memory->size < MIN_RMA_MESSAGE_SIZE))
        return MCAX_UNSUPPORTED;
    const struct range range = {memory->base, memory->size};
    struct registration *registration;
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): it cannot read a pointer as bytes */
    HASH_FIND(hh, endpoint->registrations, &range, sizeof range, registration);
    if (!registration && !(registration = add_registration(endpoint, range, memory->gpu != NULL)))
        return MCAX_UNSUPPORTED;

    const uint64_t address[2] = {(uintptr_t)memory->base, memory->gpu != NULL};
    memcpy(mempcpy(rkey, &address, sizeof address), registration->packed_rkey, registration->packed_size);
    *rkey_size = sizeof address + registration->packed_size;
    registration->references++;
    *memory_handle = registration;
    return MCAX_OK;
}

void ucx_deregister(void *opaque, void *memory_handle)
{
    struct endpoint *endpoint = opaque;
    struct registration *registration = memory_handle;
    if (--registration->references > 0)
        return;
    HASH_DEL(endpoint->registrations,
             registration); /* NOLINT(clang-analyzer-core.NullDereference): it is in the table */
    destroy_registration(endpoint->pool, registration);
}
