/* The cases that need RDMA verbs. They run in the guest that `boot` starts, which sets UCX's transports and device. */
#include "verbs.h"

struct configuration configurations[] = {
    {.name = "verbs", .settings = {"btl=ucx"}, .memory = &malloc_memory, .transport = "ucx", .path = "ucx:rma"},
    {0},
};

extern const struct test_case adapter_cases[];
extern const struct test_case worker_ep_cases[];
extern const struct test_case fabric_cases[];
extern const struct test_case packet_cases[];
extern const struct test_case verbs_registration_cases[];

/* clang-format off */
const struct test_case *const case_tables[] = {
    adapter_cases,
    worker_ep_cases,
    fabric_cases,
    packet_cases,
    verbs_registration_cases,
    NULL,
};
/* clang-format on */
