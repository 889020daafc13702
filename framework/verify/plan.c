/* Decides which cases run in which configuration, with how many rounds, and with which random numbers. */
#include "harness.h"

const struct configuration *configuration_at(size_t index)
{
    return configurations[index].name ? &configurations[index] : NULL;
}

const struct test_case *case_at(size_t index)
{
    for (const struct test_case *const *table = case_tables; *table; table++)
        for (const struct test_case *row = *table; row->name; row++)
            if (index-- == 0)
                return row;
    return NULL;
}

bool is_first_of_transport(const struct configuration *configuration)
{
    const struct configuration *first = configurations;
    while (strcmp(first->transport, configuration->transport) != 0)
        first++;
    return first == configuration;
}

static bool is_in_skipped_table(const struct test_case *test_case, const struct configuration *configuration)
{
    for (const struct test_case *const *table = configuration->skipped_tables; table && *table; table++)
        for (const struct test_case *row = *table; row->name; row++)
            if (row == test_case)
                return true;
    return false;
}

bool case_applies(const struct test_case *test_case, const struct configuration *configuration)
{
    if ((test_case->flags & (GIGABYTES | FULL_ONLY)) && !is_full_run())
        return false;

    if (is_remote_run() && ((test_case->flags & ONE_MACHINE) || !test_case->peer))
        return false;
    if (is_in_skipped_table(test_case, configuration))
        return false;
    if (configuration->fails_mid_transfer_kill && (test_case->flags & KILLS_MID_TRANSFER))
        return false;
    if ((test_case->flags & FIRST_ONLY) && configuration != configurations)
        return false;
    if (configuration->is_self && !(test_case->flags & SELF))
        return false;
    return !(test_case->flags & ONCE_PER_BTL) || is_first_of_transport(configuration);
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

unsigned thinning(void)
{
    const char *value = getenv("MCAX_TEST_THINNING");
    const unsigned long step = value ? strtoul(value, NULL, 10) : 0;
    return step > 0 ? (unsigned)step : 1;
}

/* The SplitMix64 generator. */
uint64_t random_below(uint64_t *state, uint64_t below)
{
    uint64_t mixed = *state += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return (mixed ^ mixed >> 31) % below;
}
