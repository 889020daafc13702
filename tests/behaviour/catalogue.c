/*
 * The configurations that `make check` runs the cases in: one for each data path of this tree's components.
 */
#include "runner.h"
#include "verify/harness.h"

/* The sanitizers write their reports to descriptor 2 by default, so their builds keep it open. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
__attribute__((constructor)) static void rotate_stdio(void)
{
    rotates_stdio = true;
}
#endif

struct configuration configurations[] = {
    {.name = "smcuda:mapped",
     .settings = {"btl=smcuda"},
     .memory = &library_memory,
     .transport = "smcuda",
     .path = "smcuda:mapped"},
    {.name = "smcuda:cma",
     .settings = {"btl=smcuda"},
     .memory = &malloc_memory,
     .transport = "smcuda",
     .path = "smcuda:cma",
     .path_without_cma = "smcuda:copy"},
    {.name = "smcuda:copy",
     .settings = {"btl=smcuda", "btl_smcuda_use_cma=false"},
     .memory = &malloc_memory,
     .transport = "smcuda",
     .path = "smcuda:copy"},
    {.name = "self", .memory = &malloc_memory, .transport = "self", .path = "self:mapped", .is_self = true},
#ifdef WITH_TCP
    {.name = "tcp:messages",
     .settings = {"btl=tcp"},
     .memory = &malloc_memory,
     .transport = "tcp",
     .path = "tcp:messages"},
    {.name = "tcp:threads",
     .settings = {"btl=tcp", "btl_tcp_threads=4"},
     .memory = &malloc_memory,
     .transport = "tcp",
     .path = "tcp:messages",
     .takes_turns = true},
    {.name = "tcp:one_link",
     .settings = {"btl=tcp", "btl_tcp_links=1"},
     .memory = &malloc_memory,
     .transport = "tcp",
     .path = "tcp:messages",
     .takes_turns = true},
#endif
#if defined(WITH_TCP) && defined(WITH_GPU)
    {.name = "tcp:staged",
     .settings = {"btl=tcp", "verbose=-1"},
     .memory = &gpu_memory,
     .transport = "tcp",
     .path = "tcp:staged"},
#endif
#ifdef WITH_UCX
    {.name = "ucx:messages",
     .settings = {"btl=ucx"},
     .memory = &malloc_memory,
     .transport = "ucx",
     .path = "ucx:messages",
     .takes_turns = true},
    {.name = "ucx:rma",
     .settings = {"btl=ucx", "btl_ucx_rma=native"},
     .variable = "UCX_TLS=tcp",
     .memory = &malloc_memory,
     .transport = "ucx",
     .path = "ucx:rma",
     .fails_mid_transfer_kill = true,
     .takes_turns = true},
    {.name = "ucx:rma:shm",
     .settings = {"btl=ucx", "btl_ucx_rma=native"},
     .variable = "UCX_TLS=sm",
     .memory = &malloc_memory,
     .transport = "ucx",
     .path = "ucx:rma",
     .fails_mid_transfer_kill = true,
     .takes_turns = true},
#endif
#if defined(WITH_UCX) && defined(WITH_GPU)
    {.name = "ucx:staged",
     .settings = {"btl=ucx", "verbose=-1"},
     .memory = &gpu_memory,
     .transport = "ucx",
     .path = "ucx:staged",
     .takes_turns = true},
#endif
#ifdef WITH_GPU
    {.name = "smcuda:cuda_ipc",
     .settings = {"btl=smcuda"},
     .variable = "CUDA_DOUBLE_LEAKS=1",
     .memory = &gpu_memory,
     .transport = "smcuda",
     .path = "smcuda:cuda_ipc"},
    {.name = "smcuda:staged",
     .settings = {"btl=smcuda", "btl_smcuda_use_cuda_ipc=false", "verbose=-1"},
     .memory = &gpu_memory,
     .transport = "smcuda",
     .path = "smcuda:staged"},
    {.name = "smcuda:gpu_staged",
     .settings = {"btl=smcuda", "relay_buffer_size=2m", "verbose=-1"},
     .variable = "CUDA_DOUBLE_POOLED=1",
     .memory = &gpu_memory,
     .transport = "smcuda",
     .path = "smcuda:gpu_staged",
     .is_full_only = true},
    {.name = "self:gpu", .memory = &gpu_memory, .transport = "self", .path = "self:mapped", .is_self = true},
#endif
    {0},
};
