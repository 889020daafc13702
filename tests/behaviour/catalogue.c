/* Every configuration and every case. */
#include "harness.h"

static const struct configuration configurations[] = {
    {.name = "smcuda:mapped",
     .settings = {"btl=smcuda"},
     .memory = &library_memory,
     .transport = "smcuda",
     .path = "smcuda:mapped"},
    {.name = "smcuda:cma",
     .settings = {"btl=smcuda"},
     .memory = &heap_memory,
     .transport = "smcuda",
     .path = "smcuda:cma",
     .path_without_cma = "smcuda:copy"},
    {.name = "smcuda:copy",
     .settings = {"btl=smcuda", "btl_smcuda_use_cma=false"},
     .memory = &heap_memory,
     .transport = "smcuda",
     .path = "smcuda:copy"},
    {.name = "self", .memory = &heap_memory, .transport = "self", .path = "self:mapped", .is_self = true},
};

/* Each is the end of a file in cases/, and ends with an empty row. */
extern const struct behaviour context_cases[], argument_cases[], completion_cases[], cancel_cases[], message_cases[],
    matching_cases[], callback_cases[], notify_cases[], event_loop_cases[], connect_cases[], loss_cases[],
    region_cases[], revocation_cases[], transfer_cases[], atomic_cases[], thread_cases[], process_cases[],
    resource_cases[];

static const struct behaviour *const tables[] = {
    context_cases,    argument_cases, completion_cases, cancel_cases,  message_cases, matching_cases,
    callback_cases,   notify_cases,   event_loop_cases, connect_cases, loss_cases,    region_cases,
    revocation_cases, transfer_cases, atomic_cases,     thread_cases,  process_cases, resource_cases,
};

const struct configuration *configuration_at(size_t index)
{
    return index < COUNT_OF(configurations) ? &configurations[index] : NULL;
}

const struct behaviour *behaviour_at(size_t index)
{
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        for (const struct behaviour *row = tables[i]; row->name; row++)
            if (index-- == 0)
                return row;
    return NULL;
}

static bool is_first_of_transport(const struct configuration *configuration)
{
    return configuration == configurations || strcmp(configuration[-1].transport, configuration->transport) != 0;
}

bool behaviour_applies(const struct behaviour *behaviour, const struct configuration *configuration)
{
    if ((behaviour->flags & GIGABYTES) && !is_full_run())
        return false;
    if (configuration->is_self)
        return (behaviour->flags & SELF) != 0;
    return !(behaviour->flags & ANY_PATH) || is_first_of_transport(configuration);
}

bool is_full_run(void)
{
    const char *value = getenv("MCAX_TEST_FULL");
    return value && strcmp(value, "1") == 0;
}

unsigned rounds(unsigned reduced)
{
    return is_full_run() ? 10 * reduced : reduced;
}
