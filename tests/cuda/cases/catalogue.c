/* The cases that are about GPU memory itself. The behaviour suite covers what it shares with host memory. */
#include "gpu.h"

struct configuration configurations[] = {
    {.name = "gpu",
     .settings = {"btl=smcuda", "verbose=-1"},
     .memory = &gpu_memory,
     .transport = "smcuda",
     .path = "smcuda:cuda_ipc"},
    {0},
};

extern const struct behaviour double_cases[], context_cases[], path_cases[], cache_cases[], stream_cases[],
    batch_cases[], fault_cases[];

const struct behaviour *const case_tables[] = {double_cases, context_cases, path_cases,  cache_cases,
                                               stream_cases, batch_cases,   fault_cases, NULL};
