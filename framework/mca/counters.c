/*
 * The registry of counters. A component or the core updates its own, and any thread reads them, with relaxed atomics.
 */
#include "mca/internal.h"
#include "mca/text.h"

#include <utlist.h>

enum { CACHE_LINE = 64 };

struct counter {
    mcax_counter_info_t info;
    const uint64_t *count;
    struct counter *prev, *next;
};

mcax_status_t counters_add(mcax_instance_t *instance, const mcax_counter_t *table)
{
    struct mca *mca = instance->mca;
    size_t rows = 0;
    while (table && table[rows].name)
        rows++;

    /* A cache line of padding on each side prevents false sharing with neighbouring allocations. */
    char *padded = arena_alloc(&mca->arena, CACHE_LINE + rows * sizeof(uint64_t) + CACHE_LINE);
    struct counter *counters = arena_alloc(&mca->arena, rows * sizeof(*counters));
    if (!padded || !counters)
        return arena_failure();
    instance->counters = (uint64_t *)(padded + CACHE_LINE);

    for (size_t i = 0; i < rows; i++) {
        counters[i].count = &instance->counters[i];
        counters[i].info = (mcax_counter_info_t){
            .name = registry_full_name(mca, &instance->info, table[i].name),
            .framework = instance->info.framework,
            .component = instance->info.name,
            .help = table[i].help ? table[i].help : "",
        };
        DL_APPEND(mca->counters, &counters[i]);
    }
    return arena_status(&mca->arena);
}

uint64_t *mcax_counters(mcax_instance_t *instance)
{
    return instance->counters;
}

mcax_status_t mca_get_counter(struct mca *mca, const char *name, uint64_t *value)
{
    if (!name || !value)
        return mcax_fail(MCAX_INVALID,
                         "mcax_get_counter needs a name and a pointer for the value; one of them is NULL");

    const struct counter *counter;
    DL_FOREACH(mca->counters, counter) {
        if (slice_is(slice_of(name), counter->info.name)) {
            *value = __atomic_load_n(counter->count, __ATOMIC_RELAXED);
            return MCAX_OK;
        }
    }
    return mcax_fail(MCAX_INVALID, "there is no counter \"%.200s\"; `mcax info --all` lists them", name);
}

const mcax_counter_info_t *mca_counter_info(struct mca *mca, size_t index)
{
    const struct counter *counter = mca->counters;
    for (; counter && index > 0; index--)
        counter = counter->next;
    return counter ? &counter->info : NULL;
}
