/*
 * Warns of names in a list such as `btl=^smcdua` that leave out nothing. A site's file may name components that are not
 * installed on every machine, so an unknown name is reported only if it looks like a mistake.
 */
#include "mca/internal.h"
#include "mca/open_mpi.h"

#include <limits.h>
#include <string.h>

enum { MAX_WARNINGS = 8, MAX_NAME = 64 };

/* The components that are released with mcax, whether installed or not, and words that people use for them. */
static const struct {
    const char *framework, *name, *guesses;
} released[] = {
    {"accelerator", "cuda", "gpu,nvidia"},
    {"btl", "smcuda", "shm,shmem,shared,cma,cuda,cuda_ipc"},
    {"btl", "tcp", "eth,ethernet,socket"},
    {"btl", "ucx", "rdma,ib,infiniband,roce,verbs"},
    {"btl", "sockets", ""},
    {"launch", "pmix", "mpirun,pmi,pmi2"},
    {"rcache", "gpusm", ""},
    {"rcache", "rgpusm", ""},
};

struct nearest {
    const char *name;
    unsigned distance;
};

static void consider(struct nearest *nearest, const char *written, const char *name)
{
    const unsigned distance = text_distance(written, name);
    if (distance < nearest->distance && text_is_slip(distance, name))
        *nearest = (struct nearest){name, distance};
}

const char *exclusions_nearest(const struct mca_framework *framework, const struct component *found, struct slice name)
{
    char written[MAX_NAME] = {0};
    for (size_t i = 0; i < slice_length(name) && i + 1 < sizeof(written); i++)
        written[i] = text_lower(name.start[i]);

    struct nearest nearest = {.distance = UINT_MAX};
    for (; found; found = found->next)
        if (found->framework == framework)
            consider(&nearest, written, found->instance.info.name);
    for (size_t i = 0; i < sizeof(released) / sizeof(released[0]); i++) {
        if (strcmp(released[i].framework, framework->name) != 0)
            continue;
        if (nearest.distance > 0 && text_list_find(released[i].guesses, name) >= 0)
            return released[i].name;
        consider(&nearest, written, released[i].name);
    }
    return nearest.name;
}

static bool is_one_name(struct slice name)
{
    while (!slice_is_empty(name) && strchr(TEXT_NAME_LETTERS, text_lower(*name.start)))
        name.start++;
    return slice_is_empty(name);
}

/* NULL if there is nothing to warn of. */
static const char *problem_of(struct mca *mca, const struct mca_framework *framework, const struct component *found,
                              struct slice name)
{
    if (framework->built_in && slice_is(name, framework->built_in))
        return "is part of the library, and cannot be left out";
    if (open_mpi_has_component(framework->name, name))
        return NULL;
    const char *nearest = exclusions_nearest(framework, found, name);
    if (nearest)
        return slice_is(name, nearest) ? NULL
                                       : arena_printf(&mca->arena, "is not a component; the nearest is %s", nearest);
    return is_one_name(name) ? NULL : "is not a component's name; put ',' between names";
}

void exclusions_check(struct mca *mca, const struct mca_framework *framework, const struct component *found,
                      const struct param *param, struct selection selection)
{
    unsigned count = 0;
    for (struct slice name; selection.is_exclusive && count < MAX_WARNINGS && selection_take(&selection, &name);) {
        const char *problem = problem_of(mca, framework, found, name);
        if (!problem)
            continue;
        count++;
        mcax_log(&mca->core, MCAX_LOG_WARNING, "%s, from %s, leaves out \"%.*s\", which %s", param->info.name,
                 param->info.source, SLICE_ARGS(name), problem);
    }
}
