/*
 * The configurations and the case tables of tests/cuda/gpu. These cases cover what is specific to GPU memory;
 * tests/behaviour covers what GPU and host memory have in common.
 */
#include "gpu.h"

extern const struct test_case mock_cases[], mock_capture_cases[], mock_hold_cases[], mock_peer_cases[], context_cases[],
    path_cases[], cache_cases[], stream_cases[], batch_cases[], layer_cases[], kernel_cases[], fault_cases[],
    staging_fault_cases[], query_cases[];
extern const struct test_case relay_cases[], staging_cases[];
extern const struct test_case channel_cases[], queued_cases[], pinning_cases[];
extern const struct test_case vmm_cases[];
extern const struct test_case device_cases[], import_cases[], reason_cases[];

const struct test_case *const case_tables[] = {
    mock_cases,   mock_capture_cases, mock_hold_cases, mock_peer_cases, context_cases, path_cases,
    cache_cases,  device_cases,       import_cases,    channel_cases,   queued_cases,  pinning_cases,
    stream_cases, batch_cases,        layer_cases,     kernel_cases,    fault_cases,   staging_fault_cases,
    query_cases,  staging_cases,      vmm_cases,       relay_cases,     reason_cases,  NULL};

struct configuration configurations[] = {
    {.name = "gpu",
     .settings = {"btl=smcuda", "verbose=-1"},
     .memory = &gpu_memory,
     .transport = "smcuda",
     .path = "smcuda:cuda_ipc"},
#ifdef WITH_TCP
    /* It leaves out the cases about CUDA IPC, and those that no btl has a part in. */
    {.name = "gpu:tcp",
     .settings = {"btl=tcp", "verbose=-1"},
     .memory = &gpu_memory,
     .transport = "tcp",
     .path = "tcp:staged",
     .skipped_tables =
         (const struct test_case *const[]){mock_cases,    mock_capture_cases, mock_hold_cases, mock_peer_cases,
                                           context_cases, path_cases,         cache_cases,     device_cases,
                                           import_cases,  channel_cases,      queued_cases,    pinning_cases,
                                           batch_cases,   layer_cases,        kernel_cases,    fault_cases,
                                           query_cases,   vmm_cases,          relay_cases,     NULL}},
#endif
    {0},
};
