/*
 * Reports what was given to mpirun, or written for it, and does not reach mcax: the OMPI_MCA_* variables that
 * `mpirun --mca` sets, and the variables on the -x lines of a tune file.
 *
 * mcax never obeys OMPI_MCA_*. Some of its parameters have the same names as Open MPI's, and a site sets those for its
 * MPI programs, which may also use mcax.
 */
#include "mca/internal.h"
#include "mca/open_mpi.h"
#include "mca/value.h"

#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

enum { MAX_WARNINGS = 20 };

/* Open MPI's MPI and OpenSHMEM libraries both need this one. */
static int is_open_mpi(struct dl_phdr_info *object, size_t size, void *arg)
{
    (void)size, (void)arg;
    return strstr(object->dlpi_name, "/libopen-pal") != NULL;
}

/* Whether mpirun has started this process, and no library in it reads OMPI_MCA_*. */
static bool is_launched_without_open_mpi(void)
{
    return getenv("OMPI_COMM_WORLD_SIZE") && !dl_iterate_phdr(is_open_mpi, NULL);
}

static bool has_component(const struct mca *mca, const char *framework, struct slice name)
{
    const struct component *component;
    DL_FOREACH(mca->components, component)
        if (strcmp(component->framework->name, framework) == 0 && slice_is(name, component->instance.info.name))
            return true;
    return false;
}

static bool is_meant_for_mcax(const struct mca *mca, const struct param *param, const struct setting *setting)
{
    if (!open_mpi_has_param(param->info.name))
        return true;
    if (param->winner && param->winner->precedence >= SOURCE_ENVIRONMENT)
        return false; /* the user knows how to set mcax's */

    /* A list of components shows whose it is, if it has a name that only one of the two knows. */
    struct selection selection = {0};
    if (param->row.type != MCAX_PARAM_LIST || selection_parse(setting->value, &selection) != MCAX_OK)
        return is_launched_without_open_mpi();
    bool has_only_ours = false;
    for (struct slice name; selection_take(&selection, &name);) {
        const bool is_ours = has_component(mca, param->info.name, name);
        if (!is_ours && !slice_is(name, "self"))
            return false;
        has_only_ours |= is_ours && !selection.is_exclusive && !open_mpi_has_component(param->info.name, name);
    }
    return has_only_ours || is_launched_without_open_mpi();
}

/* Such as "MCAX_BTL='^tcp'". */
static const char *as_variable(struct mca *mca, const struct setting *setting)
{
    const char *value = setting->value;
    const char *quote = value[strspn(value, TEXT_NAME_LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZ,./:-")] ? "'" : "";
    char name[128] = {0};
    for (size_t i = 0; setting->name[i] && i + 1 < sizeof(name); i++)
        name[i] = text_upper(setting->name[i]);
    return arena_printf(&mca->arena, "MCAX_%s=%s%.200s%s", name, quote, value, quote);
}

static void check_open_mpi_variable(struct mca *mca, const struct setting *setting)
{
    const struct param *param = registry_find(mca, setting->name);
    struct value value;
    if (!param || (value_parse(&mca->arena, &param->row, setting->value, &value) == MCAX_OK &&
                   strcmp(value.text, param->info.value) == 0))
        return;
    if (is_meant_for_mcax(mca, param, setting))
        mcax_log(&mca->core, MCAX_LOG_WARNING,
                 "%s, which `mpirun --mca` sets, is Open MPI's and has no effect on mcax; write `mpirun -x %s`",
                 setting->place, as_variable(mca, setting));
    else
        mcax_log(&mca->core, MCAX_LOG_INFO, "%s is taken to be for Open MPI; for mcax it would be %s", setting->place,
                 as_variable(mca, setting));
}

void mpirun_check(struct mca *mca)
{
    const struct setting *setting;
    DL_FOREACH(mca->sources.open_mpi_variables, setting)
        check_open_mpi_variable(mca, setting);

    /* A library cannot set a variable safely, since another thread may be reading the environment. */
    size_t count = 0;
    DL_FOREACH(mca->sources.exports, setting)
        if (!getenv(setting->name) && ++count <= MAX_WARNINGS)
            mcax_log(&mca->core, MCAX_LOG_WARNING,
                     "-x %.200s, from %s, has no effect, since mcax sets no environment variable; export it, or give "
                     "the file to `mpirun --tune` too",
                     setting->name, sources_describe(&mca->sources, setting));
    if (count > MAX_WARNINGS)
        mcax_log(&mca->core, MCAX_LOG_WARNING, "%zu more -x options have no effect", count - MAX_WARNINGS);
}
