/* The cases that test how the ucx btl starts UCX: with which devices, and with what resources. */
#include "cluster.h"

struct configuration configurations[] = {
    {.name = "ucx", .settings = {"btl=ucx"}, .memory = &malloc_memory, .transport = "ucx", .path = "ucx:messages"},
    {0},
};

extern const struct test_case device_cases[], resource_limit_cases[], packet_cases[], ucx_thread_cases[],
    ucx_window_cases[], registration_cases[], slow_registration_cases[], ucx_startup_cases[];
const struct test_case *const case_tables[] = {device_cases,
                                               resource_limit_cases,
                                               packet_cases,
                                               ucx_thread_cases,
                                               ucx_window_cases,
                                               registration_cases,
                                               slow_registration_cases,
                                               ucx_startup_cases,
                                               NULL};
