/*
 * The configurations that `make check` runs the cases in: one for each data path of this tree's components.
 */
#include "verify/harness.h"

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
    {.name = "tcp", .settings = {"btl=tcp"}, .memory = &malloc_memory, .transport = "tcp", .path = "tcp:messages"},
#ifdef WITH_UCX
    {.name = "ucx:messages",
     .settings = {"btl=ucx"},
     .memory = &malloc_memory,
     .transport = "ucx",
     .path = "ucx:messages"},
    {.name = "ucx:rma",
     .settings = {"btl=ucx", "btl_ucx_rma=native"},
     .variable = "UCX_TLS=tcp",
     .memory = &malloc_memory,
     .transport = "ucx",
     .path = "ucx:rma",
     .fails_mid_transfer_kill = true},
    {.name = "ucx:rma:shm",
     .settings = {"btl=ucx", "btl_ucx_rma=native"},
     .variable = "UCX_TLS=sm",
     .memory = &malloc_memory,
     .transport = "ucx",
     .path = "ucx:rma",
     .fails_mid_transfer_kill = true},
#endif
#if defined(WITH_UCX) && defined(WITH_GPU)
    {.name = "ucx:staged",
     .settings = {"btl=ucx", "verbose=-1"},
     .memory = &gpu_memory,
     .transport = "ucx",
     .path = "ucx:staged"},
#endif
#ifdef WITH_GPU
    {.name = "smcuda:cuda_ipc",
     .settings = {"btl=smcuda"},
     .memory = &gpu_memory,
     .transport = "smcuda",
     .path = "smcuda:cuda_ipc"},
    {.name = "smcuda:staged",
     .settings = {"btl=smcuda", "btl_smcuda_use_cuda_ipc=false", "verbose=-1"},
     .memory = &gpu_memory,
     .transport = "smcuda",
     .path = "smcuda:staged"},
    {.name = "self:gpu", .memory = &gpu_memory, .transport = "self", .path = "self:mapped", .is_self = true},
#endif
    {0},
};
