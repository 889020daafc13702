/* Replaces, for this program and every library in it, the calls by which UCX and mcax find and use GPUDirect RDMA. */
#include "gpudirect.h"

#include "../cuda/cases/gpu.h"
#include "../cuda/mock/control.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define REAL(name) ((__typeof__(name) *)dlsym(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD), #name))

enum { MAX_REGISTRATIONS = 256 };

atomic_size_t registered_gpu_bytes;
static struct ibv_mr *_Atomic registrations[MAX_REGISTRATIONS];

static bool has(unsigned feature)
{
    return this_case && this_case->variant & feature;
}

EXPORT int access(const char *path, int mode)
{
    if (has(PEER_MEMORY) && strcmp(path, "/sys/module/nvidia_peermem/version") == 0)
        return 0;
    return faccessat(AT_FDCWD, path, mode, 0);
}

static void *pages_of(uint64_t address)
{
    return ((mock_pages_fn *)driver_symbol("cuMockPages"))(address);
}

/* The kernel wants an address and its pages at the same offset in a page, which small allocations of the mock are not.
 */
static struct ibv_mr *register_pages(struct ibv_pd *domain, void *pages, size_t size, uint64_t address, unsigned rights)
{
    struct ibv_mr *registration = REAL(ibv_reg_mr_iova2)(domain, pages, size, address, rights);
    if (!registration)
        return NULL;
    registered_gpu_bytes += size;
    for (size_t i = 0; !atomic_compare_exchange_strong(&registrations[i], &(struct ibv_mr *){NULL}, registration); i++)
        EXPECT(i + 1 < MAX_REGISTRATIONS);
    return registration;
}

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t size, uint64_t address,
                                       unsigned rights)
{
    void *pages = has(PEER_MEMORY) && !has(REFUSES_PAGES) ? pages_of((uintptr_t)start) : NULL;
    return pages ? register_pages(domain, pages, size, address, rights)
                 : REAL(ibv_reg_mr_iova2)(domain, start, size, address, rights);
}

EXPORT struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t size, uint64_t address, int fd,
                                        int rights)
{
    if (!has(DMA_BUF) || strcmp(domain->context->device->name, "rxe0") != 0)
        return REAL(ibv_reg_dmabuf_mr)(domain, offset, size, address, fd, rights);
    uint64_t start;
    if (pread(fd, &start, sizeof start, 0) != sizeof start)
        return NULL;
    return register_pages(domain, pages_of(start + offset), size, address, (unsigned)rights);
}

EXPORT int ibv_dereg_mr(struct ibv_mr *registration)
{
    for (size_t i = 0; i < MAX_REGISTRATIONS; i++)
        if (atomic_compare_exchange_strong(&registrations[i], &(struct ibv_mr *){registration}, NULL))
            registered_gpu_bytes -= registration->length;
    return REAL(ibv_dereg_mr)(registration);
}
