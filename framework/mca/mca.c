/* Opens and closes a context's MCA, and declares the parameters that the MCA itself uses. */
#include "mca/error.h"
#include "mca/internal.h"
#include "mca/text.h"

#include <stdlib.h>
#include <string.h>

static const mcax_param_t param_files = {MCAX_PATHS_PARAM(struct mca_config, param_files), .default_text = "",
                                         .level = 2,
                                         .help = "Further parameter files to read. They override the user's and the "
                                                 "site's files. Among them, the leftmost wins."};

static const mcax_param_t params[] = {
    {MCAX_INT_PARAM(struct mca_config, verbose), .default_text = "0", .min = -1, .max = 100, .level = 1,
     .help = "What is logged on stderr: -1 nothing, 0 warnings, 1 the choices made and why, 2 detail, 3 everything."},
    {MCAX_PATHS_PARAM(struct mca_config, component_path), .default_text = "", .level = 3,
     .help = "Folders to search for plugins before the installed one. Of two plugins with the same name, the first "
             "found is used."},
    {0},
};

static mcax_status_t read_sources(struct mca *mca, const char *const *settings)
{
    struct param *named = NULL;
    mcax_status_t status = install_locate(&mca->arena, &mca->install);
    if (status == MCAX_OK)
        status = sources_read(&mca->sources, mca->install.etc, settings);
    if (status == MCAX_OK)
        status = registry_add(mca, &mca->core.info, &param_files, &mca->config, &named);
    if (status != MCAX_OK)
        return status;
    return sources_read_named(&mca->sources, mca->config.param_files, named->info.source);
}

static mcax_status_t register_and_open(struct mca *mca, const struct mca_plan *plan)
{
    struct component *found = NULL;
    mcax_status_t status = registry_add_all(mca, &mca->core.info, params, &mca->config);
    if (status == MCAX_OK)
        status = registry_add_all(mca, &mca->core.info, plan->params, plan->config);
    if (status == MCAX_OK)
        status = counters_add(&mca->core, plan->counters);
    if (status == MCAX_OK)
        status = repository_scan(mca, plan->frameworks, &found);
    for (const struct mca_framework *framework = plan->frameworks; status == MCAX_OK && framework->name; framework++)
        status = framework_open(mca, framework, &found);
    if (status != MCAX_OK)
        return status;
    mpirun_check(mca);
    return spelling_check(mca, plan->frameworks);
}

static void discard_line(void *arg, int level, const char *line)
{
    (void)arg, (void)level, (void)line;
}

mcax_status_t mca_open(const struct mca_plan *plan, const char *const *settings, struct mca **opened)
{
    struct mca *mca = calloc(1, sizeof(*mca));
    if (!mca)
        return arena_failure();
    mca->core.mca = mca;
    const bool is_retry = plan->rejections && plan->rejections->is_retry;
    log_open(&mca->log, is_retry ? (struct log_target){.callback = discard_line} : plan->log_target);
    mca->sources.arena = &mca->arena;
    mca->rejections = mca->sources.rejections = plan->rejections;

    /* A component that cannot run sets mcax_last_error. A successful open must leave the caller's unchanged. */
    const char *earlier_error = slice_copy(&mca->arena, slice_of(mcax_last_error()));

    mcax_status_t status = read_sources(mca, settings);
    if (status == MCAX_OK)
        status = register_and_open(mca, plan);
    if (mca->arena.ran_out)
        status = arena_failure();
    if (status != MCAX_OK) {
        mca_close(mca);
        return status;
    }
    mca->rejections = mca->sources.rejections = NULL;
    if (is_retry)
        log_redirect(&mca->log, plan->log_target);
    mca_error_set(earlier_error);
    mca->log.is_opening = false;
    *opened = mca;
    return MCAX_OK;
}

void mca_close(struct mca *mca)
{
    if (!mca)
        return;

    /* The caller may be cleaning up after a failure, so a component's `close` must not overwrite mcax_last_error. */
    char error[TEXT_MAX_LINE] = {0};
    memcpy(error, mcax_last_error(), strlen(mcax_last_error()));
    frameworks_close(mca);
    mca_error_set(error);

    log_close(&mca->log);
    arena_free(&mca->arena);
    free(mca);
}

struct log *mca_log(struct mca *mca)
{
    return &mca->log;
}

mcax_instance_t *mca_core(struct mca *mca)
{
    return &mca->core;
}

const char *mca_param_file(struct mca *mca, size_t index)
{
    return sources_file(&mca->sources, index);
}
