/* Questions about cuMemHostRegister: on a sealed memfd that two processes share, on huge pages, and on overlaps. */
#include "probe.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define RING (8 * MIB)

static CUresult pin(void *start, size_t size)
{
    return cu.MemHostRegister(start, size, CU_MEMHOSTREGISTER_PORTABLE);
}

static char *map_ring(int fd, int protection)
{
    char *ring = mmap(NULL, RING, protection, MAP_SHARED, fd, 0);
    MUST_BE_TRUE(ring != MAP_FAILED);
    return ring;
}

static void rpc_write_ring(struct rpc_args *args)
{
    char *ring = map_ring(args->value, PROT_READ | PROT_WRITE);
    args->result = pin(ring, RING);
    MUST(copy_and_wait(address(ring), new_device_memory(RING, NEW), RING));
}

static void ask_memfd(void)
{
    int fd = memfd_create("probe", MFD_ALLOW_SEALING);
    MUST_BE_TRUE(fd >= 0 && ftruncate(fd, RING) == 0);
    MUST_BE_TRUE(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0);
    struct peer peer = start_with_peer();
    char *ring = map_ring(fd, PROT_READ | PROT_WRITE);
    CUdeviceptr local = new_device_memory(RING, BLANK);

    answer_result("register", pin(ring, RING));
    answer_result("peer_registers", peer_call(peer, rpc_write_ring, (struct rpc_args){.value = fd}).result);
    MUST(copy_and_wait(local, address(ring), RING));
    answer("gpu_to_gpu_through_ring", "%s", byte_name_at(local + RING - 1));
    stall(stream);
    answer_waited("async_copy_to_ring", cu.MemcpyAsync(address(ring), local, RING, stream));
    answer_result("second_mapping", pin(map_ring(fd, PROT_READ | PROT_WRITE), RING));
    char *read_only = map_ring(fd, PROT_READ);
    answer_result("read_only_mapping", pin(read_only, RING));
    answer_result("read_only_mapping_with_flag", cu.MemHostRegister(read_only, RING, CU_MEMHOSTREGISTER_READ_ONLY));

    peer_kill(peer);
    memset(ring, OLD, RING);
    MUST(copy_and_wait(local, address(ring), RING));
    answer("after_peer_death", "%s", byte_name_at(local));

    answer_whether("hole_punched", fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, RING) == 0);
    memset(ring, NEW, RING);
    MUST(copy_and_wait(local, address(ring), RING));
    answer("gpu_reads_after_hole_and_rewrite", "%s", byte_name_at(local));

    MUST_BE_TRUE(munmap(ring, RING) == 0);
    answer_result("unregister_after_munmap", cu.MemHostUnregister(ring));
}

/* Maps a new memfd at a multiple of the huge page size, as mcax_alloc does, and fills it. */
static char *map_aligned_memfd(size_t size)
{
    int fd = memfd_create("probe", 0);
    char *room = mmap(NULL, size + BLOCK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST_BE_TRUE(fd >= 0 && ftruncate(fd, (off_t)size) == 0 && room != MAP_FAILED);
    char *base = mmap(room + -(uintptr_t)room % BLOCK, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
    MUST_BE_TRUE(base != MAP_FAILED);
    return memset(base, OLD, size);
}

static void answer_collapse(char *base, size_t size)
{
    answer("collapse", "%s", madvise(base, size, MADV_COLLAPSE) == 0 ? "ok" : strerror(errno));
}

/* Collapsing moves the bytes to new pages. If that happens under a pin, the GPU goes on reading the old ones. */
static void pin_and_collapse(const char *name, bool collapses_first)
{
    const size_t size = 32 * MIB;
    char *base = map_aligned_memfd(size);
    CUdeviceptr local = new_device_memory(size, BLANK);
    set_topic("%s", name);
    if (collapses_first)
        answer_collapse(base, size);
    double start = now_us();
    CUresult result = cu.MemHostRegister(base, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    double took_us = now_us() - start;
    if (answer_result("register", result) != CUDA_SUCCESS)
        return;
    answer("time", "%.0f us for 32 MiB", took_us);
    if (!collapses_first)
        answer_collapse(base, size);
    memset(base, NEW, size);
    MUST(copy_and_wait(local, address(base), size));
    answer("copy_reads", "%s", byte_name_at(local + size - 1));

    fill(local, KIB, BLANK);
    struct spans spans = new_spans(1);
    spans_add(&spans, local, address(base + size - KIB), KIB);
    MUST(copy_by_kernel(&spans, stream));
    answer("kernel_reads_by_host_address", "%s", byte_name_at(local));
    answer_result("unregister", cu.MemHostUnregister(base));
}

static void ask_huge_pages(void)
{
    gpu_start();
    MUST(load_kernels());
    pin_and_collapse("collapsed_then_pinned", true);
    pin_and_collapse("pinned_then_collapsed", false);
}

static void try_range(const char *name, char *start, size_t size)
{
    if (answer_result(name, pin(start, size)) == CUDA_SUCCESS)
        MUST(cu.MemHostUnregister(start));
}

static void ask_overlaps(void)
{
    gpu_start();
    char *all = new_pageable_memory(4 * MIB, OLD), *middle = all + MIB;
    CUdeviceptr local = new_device_memory(4 * MIB, BLANK);

    MUST(pin(middle, MIB));
    try_range("same_range", middle, MIB);
    try_range("inside", middle + 4 * KIB, 4 * KIB);
    try_range("over_the_end", middle + MIB / 2, MIB);
    try_range("around", all, 3 * MIB);
    answer_result("copy_leaving_range", copy_and_wait(local, address(middle), 2 * MIB));
    answer_result("copy_entering_range", copy_and_wait(local, address(all), 2 * MIB));
    answer_result("adjacent", pin(middle + MIB, MIB));
    answer_result("copy_across_two_ranges", copy_and_wait(local, address(middle), 2 * MIB));
    answer_result("unregister_interior", cu.MemHostUnregister(middle + 4 * KIB));
    answer_result("unregister_unknown", cu.MemHostUnregister(all));
    answer_result("unaligned", pin(all + 100, 100));
    try_range("other_bytes_of_that_page", all + 1000, 100);
    try_range("already_pinned", new_pinned_memory(MIB, OLD), MIB);
}

const struct question host_questions[] = {
    {"host.memfd", .ask = ask_memfd},
    {"host.huge_pages", .ask = ask_huge_pages},
    {"host.overlap", .ask = ask_overlaps},
    {0},
};
