/* Decides which cases run in which configuration, and with how many rounds. */
#include "harness.h"

const struct configuration *configuration_at(size_t index)
{
    return configurations[index].name ? &configurations[index] : NULL;
}

const struct behaviour *behaviour_at(size_t index)
{
    for (const struct behaviour *const *table = case_tables; *table; table++)
        for (const struct behaviour *row = *table; row->name; row++)
            if (index-- == 0)
                return row;
    return NULL;
}

static bool is_first_of_transport(const struct configuration *configuration)
{
    const struct configuration *first = configurations;
    while (strcmp(first->transport, configuration->transport) != 0)
        first++;
    return first == configuration;
}

bool behaviour_applies(const struct behaviour *behaviour, const struct configuration *configuration)
{
    if ((behaviour->flags & (GIGABYTES | FULL_ONLY)) && !is_full_run())
        return false;

    if (configuration->is_fragile && (behaviour->flags & KILLS_MID_TRANSFER))
        return false;
    if ((behaviour->flags & FIRST_ONLY) && configuration != configurations)
        return false;
    if (configuration->is_self && !(behaviour->flags & SELF))
        return false;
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
