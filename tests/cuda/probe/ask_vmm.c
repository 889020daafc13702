/*
 * Questions about memory from cuMemCreate: which ids tell one mapping from the next, which handle types there are, what
 * an importer sees when the owner unmaps, which calls wait, and what sharing costs.
 */
#include "probe.h"

#include <sys/socket.h>

#define DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

typedef CUmemGenericAllocationHandle chunk_t;

static CUdeviceptr reserve(size_t size)
{
    CUdeviceptr base;
    MUST(cu.MemAddressReserve(&base, size, 0, 0, 0));
    return base;
}

static chunk_t new_chunk(size_t size)
{
    chunk_t chunk;
    MUST(create_chunk(&chunk, size, DESCRIPTOR));
    return chunk;
}

static void map_chunk(CUdeviceptr at, size_t size, chunk_t chunk)
{
    MUST(cu.MemMap(at, size, 0, chunk, 0));
    MUST(allow_access(at, size));
}

/* ---- Identities and handle types ---- */

struct ids {
    unsigned long long buffer, block;
};

/* An id that the driver does not give stays 0. */
static struct ids ids_at(CUdeviceptr pointer)
{
    struct ids ids = {0};
    cu.PointerGetAttribute(&ids.buffer, CU_POINTER_ATTRIBUTE_BUFFER_ID, pointer);
    cu.PointerGetAttribute(&ids.block, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, pointer);
    return ids;
}

static const char *compare_ids(unsigned long long before, unsigned long long after)
{
    return !before || !after ? "missing" : before == after ? "same" : "differs";
}

static void answer_ids(const char *name, struct ids before, CUdeviceptr pointer)
{
    struct ids after = ids_at(pointer);
    answer(name, "buffer id %s, block id %s", compare_ids(before.buffer, after.buffer),
           compare_ids(before.block, after.block));
}

static void ask_ids(void)
{
    gpu_start();
    CUdeviceptr base = reserve(3 * BLOCK);
    chunk_t chunk = new_chunk(BLOCK), retained;
    map_chunk(base, BLOCK, chunk);
    struct ids first = ids_at(base);

    map_chunk(base + BLOCK, BLOCK, new_chunk(BLOCK));
    answer_ids("neighbour", first, base + BLOCK);
    answer_ids("after_mapping_neighbour", first, base);
    map_chunk(base + 2 * BLOCK, BLOCK, chunk);
    answer_ids("second_mapping_of_chunk", first, base + 2 * BLOCK);
    MUST(cu.MemUnmap(base + 2 * BLOCK, BLOCK));
    MUST(cu.MemRetainAllocationHandle(&retained, (void *)(uintptr_t)base));
    answer_whether("retained_handle_is_the_original", retained == chunk);
    MUST(cu.MemRelease(retained));

    MUST(cu.MemUnmap(base, BLOCK));
    answer_ids("unmapped", first, base);
    map_chunk(base, BLOCK, chunk);
    answer_ids("same_chunk_remapped", first, base);

    /* As in vLLM's sleep and wake. */
    first = ids_at(base);
    MUST(cu.MemUnmap(base, BLOCK));
    MUST(cu.MemRelease(chunk));
    map_chunk(base, BLOCK, new_chunk(BLOCK));
    answer_ids("new_chunk_mapped", first, base);
}

static void answer_handle_types(const char *name, CUdeviceptr pointer)
{
    uint64_t types = 0;
    CUresult result = cu.PointerGetAttribute(&types, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, pointer);
    answer(name, "%s, types %#llx", result_text(result), (unsigned long long)types);
}

static void ask_handle_types(void)
{
    static const struct {
        const char *name;
        CUmemAllocationHandleType types;
    } kinds[] = {{"none", CU_MEM_HANDLE_TYPE_NONE},
                 {"descriptor", DESCRIPTOR},
                 {"fabric", CU_MEM_HANDLE_TYPE_FABRIC},
                 {"both", DESCRIPTOR | CU_MEM_HANDLE_TYPE_FABRIC}};
    gpu_start();
    CUdeviceptr pointer;
    MUST(cu.MemAllocAsync(&pointer, BLOCK, stream));
    sync_stream();
    answer_handle_types("default_pool", pointer);

    for (size_t i = 0; i < COUNT(kinds); i++) {
        chunk_t chunk;
        set_topic("%s", kinds[i].name);
        if (answer_result("create", create_chunk(&chunk, BLOCK, kinds[i].types)) != CUDA_SUCCESS)
            continue;
        map_chunk(pointer = reserve(BLOCK), BLOCK, chunk);
        answer_handle_types("attribute", pointer);
        CUmemAllocationProp properties = {0};
        CUresult result = cu.MemGetAllocationPropertiesFromHandle(&properties, chunk);
        answer("properties", "%s, types %#x", result_text(result), (unsigned)properties.requestedHandleTypes);
        answer_result("export_descriptor", cu.MemExportToShareableHandle(&(int){0}, chunk, DESCRIPTOR, 0));
        answer_result("export_fabric",
                      cu.MemExportToShareableHandle(&(CUmemFabricHandle){0}, chunk, CU_MEM_HANDLE_TYPE_FABRIC, 0));
    }
}

/* ---- Sharing. The peer owns the chunks, and passes their descriptors over a socket pair ---- */

static int sockets[2];

static struct peer start_with_owner(void)
{
    MUST_BE_TRUE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    return start_with_peer();
}

/* Sends `fd`, or receives a descriptor and returns it if `fd` is -1. */
static int pass_descriptor(int fd)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *header = (struct cmsghdr *)control;
    *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    MUST_BE_TRUE((fd < 0 ? recvmsg(sockets[0], &message, 0) : sendmsg(sockets[1], &message, 0)) == 1);
    memcpy(&fd, CMSG_DATA(header), sizeof fd);
    return fd;
}

/* Maps a new chunk at args->pointer, or anywhere if that is 0. Sets args->us to the time that the export took. */
static void rpc_share_chunk(struct rpc_args *args)
{
    chunk_t chunk = new_chunk(args->size);
    args->pointer = args->pointer ? args->pointer : reserve(args->size);
    map_chunk(args->pointer, args->size, chunk);
    MUST(cu.MemRelease(chunk));
    fill(args->pointer, KIB, args->value);

    int fd;
    double start = now_us();
    MUST(cu.MemRetainAllocationHandle(&chunk, (void *)(uintptr_t)args->pointer));
    MUST(cu.MemExportToShareableHandle(&fd, chunk, DESCRIPTOR, 0));
    MUST(cu.MemRelease(chunk));
    args->us = now_us() - start;
    close(pass_descriptor(fd));
}

static void rpc_unmap(struct rpc_args *args)
{
    args->result = cu.MemUnmap(args->pointer, args->size);
}

static CUresult import_chunk(chunk_t *chunk, int fd)
{
    CUresult result = cu.MemImportFromShareableHandle(chunk, (void *)(intptr_t)fd, DESCRIPTOR);
    close(fd);
    return result;
}

static void ask_owner_unmaps(void)
{
    struct peer owner = start_with_owner();
    struct rpc_args shared = peer_call(owner, rpc_share_chunk, (struct rpc_args){.size = BLOCK, .value = OLD});
    chunk_t chunk;
    CUdeviceptr imported = reserve(BLOCK);
    MUST(import_chunk(&chunk, pass_descriptor(-1)));
    map_chunk(imported, BLOCK, chunk);
    MUST(cu.MemRelease(chunk));

    answer("reads", "%s", byte_name_at(imported));
    answer_handle_types("imported", imported);
    answer_result("owner_unmaps", peer_call(owner, rpc_unmap, shared).result);
    shared.value = NEW;
    peer_call(owner, rpc_share_chunk, shared);
    answer("reads_after_owners_remap", "%s", byte_name_at(imported));
    peer_kill(owner);
    answer("reads_after_owners_death", "%s", byte_name_at(imported));
    answer_result("import_after_owners_death", import_chunk(&chunk, pass_descriptor(-1)));
    answer_result("unmap", cu.MemUnmap(imported, BLOCK));
}

static void ask_behind_kernel(void)
{
    struct peer owner = start_with_owner();
    peer_call(owner, rpc_share_chunk, (struct rpc_args){.size = BLOCK});
    MUST(load_kernels());
    chunk_t own, imported;
    CUdeviceptr base;

#define BEHIND(name, call) (stall_in_kernel(stream), answer_waited(name, call))
    BEHIND("create", create_chunk(&own, BLOCK, DESCRIPTOR));
    BEHIND("export", cu.MemExportToShareableHandle(&(int){0}, own, DESCRIPTOR, 0));
    BEHIND("release", cu.MemRelease(own));
    BEHIND("import", import_chunk(&imported, pass_descriptor(-1)));
    BEHIND("reserve", cu.MemAddressReserve(&base, BLOCK, 0, 0, 0));
    BEHIND("map", cu.MemMap(base, BLOCK, 0, imported, 0));
    BEHIND("set_access", allow_access(base, BLOCK));
    BEHIND("unmap", cu.MemUnmap(base, BLOCK));
    BEHIND("address_free", cu.MemAddressFree(base, BLOCK));
#undef BEHIND
}

/* Shares chunks of the size of PyTorch's expandable segments. The answers are means for one chunk. */
static void ask_costs(void)
{
    const size_t count = 64, size = 20 * MIB;
    struct peer owner = start_with_owner();
    CUdeviceptr base = reserve(count * size);
    double export_us = 0, import_us = 0, map_us = 0;
    for (size_t i = 0; i < count; i++) {
        export_us += peer_call(owner, rpc_share_chunk, (struct rpc_args){.size = size}).us;
        int fd = pass_descriptor(-1);
        chunk_t chunk;
        double start = now_us();
        MUST(import_chunk(&chunk, fd));
        double imported = now_us();
        MUST(cu.MemMap(base + i * size, size, 0, chunk, 0));
        MUST(cu.MemRelease(chunk));
        import_us += imported - start;
        map_us += now_us() - imported;
    }
    double start = now_us();
    MUST(allow_access(base, count * size));
    double allowed = now_us();
    MUST(cu.MemUnmap(base, count * size));
    double unmapped = now_us();
    answer("export", "%.1f us", export_us / (double)count);
    answer("import", "%.1f us", import_us / (double)count);
    answer("map", "%.1f us", map_us / (double)count);
    answer("set_access", "%.1f us", (allowed - start) / (double)count);
    answer("unmap", "%.1f us", (unmapped - allowed) / (double)count);
}

const struct question vmm_questions[] = {
    {"vmm.ids", .ask = ask_ids},
    {"vmm.handle_types", .ask = ask_handle_types},
    {"vmm.owner_unmaps", .ask = ask_owner_unmaps},
    {"vmm.behind_kernel", .ask = ask_behind_kernel},
    {"vmm.time", .ask = ask_costs},
    {0},
};
