/* Reads settings from the parameter files, the MCAX_* environment variables and the arguments of mcax_open. */
#include "mca/sources.h"
#include "mca/param_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utlist.h>

/* A lenient open gives up on a file after this many bad lines, since it is then hardly a parameter file. */
enum { MAX_BAD_LINES = 20 };

struct source_file {
    struct sources *sources;
    const char *path;
    enum precedence precedence;
    unsigned bad_lines;
    bool is_tune_file; /* it has an -x option that release 0.1 refused, or one for a variable of mcax's */
    struct source_file *next;
};

/* Appends a copy of `origin`, with this value and name, to `list`. */
static mcax_status_t add_setting(struct sources *sources, struct setting **list, struct slice name, struct slice value,
                                 struct setting origin)
{
    const bool is_parameter = list != &sources->exports;
    if (is_parameter && slice_take(&name, "MCAX_"))
        slice_take(&name, "MCA_");

    struct setting *setting = arena_alloc(sources->arena, sizeof(*setting) + slice_length(name) + 1);
    if (!setting)
        return arena_failure();
    char *own_name = memcpy(setting + 1, name.start, slice_length(name));
    for (size_t i = 0; is_parameter && i < slice_length(name); i++)
        own_name[i] = text_lower(own_name[i]);

    *setting = origin;
    setting->name = own_name;
    setting->value = slice_copy(sources->arena, value);
    DL_APPEND(*list, setting);
    return arena_status(sources->arena);
}

/* MCAX_TEST_* variables are not settings: they are reserved for the test suites of mcax and of components. */
static bool is_our_variable(struct slice name)
{
    return slice_take(&name, "MCAX_") && !slice_take(&name, "TEST_");
}

static mcax_status_t add_entry(void *arg, const struct param_file_entry *entry)
{
    struct source_file *file = arg;
    struct sources *sources = file->sources;
    struct setting origin = {.precedence = file->precedence, .place = file->path, .line = entry->line};
    if (!slice_is_empty(entry->options))
        origin.value_with_options = slice_copy(sources->arena, (struct slice){entry->value.start, entry->options.end});
    if (!entry->is_variable)
        return add_setting(sources, &sources->settings, entry->name, entry->value, origin);

    const bool is_ours = is_our_variable(entry->name);
    file->is_tune_file |= !entry->follows_bare_value || (is_ours && entry->value.start);
    if (!entry->value.start) /* it passes on a variable from the environment, which this process has already */
        return MCAX_OK;
    return add_setting(sources, is_ours ? &sources->settings : &sources->exports, entry->name, entry->value, origin);
}

static mcax_status_t on_bad_line(void *arg)
{
    struct source_file *file = arg;
    return ++file->bad_lines < MAX_BAD_LINES ? rejections_absorb(file->sources->rejections, MCAX_INVALID)
                                             : MCAX_INVALID;
}

/* `origin` is NULL, or the source of the param_files that names this file. */
static mcax_status_t read_file(struct sources *sources, const char *path, enum precedence precedence,
                               const char *origin)
{
    struct source_file *file = arena_alloc(sources->arena, sizeof(*file));
    if (!file)
        return arena_failure();
    *file = (struct source_file){.sources = sources, .path = path, .precedence = precedence};

    mcax_status_t status = param_file_read(path, &(struct param_file_reader){add_entry, on_bad_line, file});
    struct setting *setting;
    DL_FOREACH(sources->settings, setting)
        if (file->is_tune_file && setting->place == path)
            setting->value_with_options = NULL;
    if (status != MCAX_OK) {
        if (origin)
            mcax_fail(status, "%s; param_files was set by %s", mcax_last_error(), origin);
        return rejections_absorb(sources->rejections, status);
    }

    struct source_file **position = &sources->files;
    while (*position && (*position)->precedence > precedence)
        position = &(*position)->next;
    file->next = *position;
    *position = file;
    return MCAX_OK;
}

/* A missing file is skipped. So is the user's file if HOME cannot be entered, as can happen after `sudo -u`. */
static mcax_status_t read_file_if_present(struct sources *sources, const char *folder, const char *name,
                                          enum precedence precedence)
{
    const char *path = arena_printf(sources->arena, "%s/%s", folder, name);
    struct stat file;
    if (stat(path, &file) < 0 &&
        (errno == ENOENT || errno == ENOTDIR || (errno == EACCES && precedence == SOURCE_USER_FILE)))
        return arena_status(sources->arena);
    return read_file(sources, path, precedence, NULL);
}

static bool split_assignment(const char *assignment, struct slice *name, struct slice *value)
{
    const char *equals = strchr(assignment, '=');
    if (!equals)
        return false;
    *name = slice_trim((struct slice){assignment, equals});
    *value = slice_trim(slice_of(equals + 1));
    return !slice_is_empty(*name);
}

static mcax_status_t read_variable(struct sources *sources, const char *variable)
{
    struct slice name, value;
    if (!split_assignment(variable, &name, &value))
        return MCAX_OK;
    struct slice rest = name;
    const bool is_open_mpis = slice_take(&rest, "OMPI_MCA_");
    if (!is_open_mpis && !is_our_variable(name))
        return MCAX_OK;
    return add_setting(sources, is_open_mpis ? &sources->open_mpi_variables : &sources->settings, rest, value,
                       (struct setting){.precedence = SOURCE_ENVIRONMENT, .place = slice_copy(sources->arena, name)});
}

static mcax_status_t read_environment(struct sources *sources)
{
    mcax_status_t status = MCAX_OK;
    for (char **variable = environ; status == MCAX_OK && variable && *variable; variable++)
        status = read_variable(sources, *variable);
    return status;
}

static mcax_status_t read_caller_settings(struct sources *sources, const char *const *settings)
{
    mcax_status_t status = MCAX_OK;
    for (; status == MCAX_OK && settings && *settings; settings++) {
        struct slice name, value;
        if (split_assignment(*settings, &name, &value))
            status =
                add_setting(sources, &sources->settings, name, value, (struct setting){.precedence = SOURCE_CALLER});
        else
            status = rejections_absorb(
                sources->rejections,
                mcax_fail(MCAX_INVALID, "the setting \"%.200s\" is not of the form name=value", *settings));
    }
    return status;
}

mcax_status_t sources_read(struct sources *sources, const char *etc, const char *const *caller_settings)
{
    const char *home = getenv("HOME");
    mcax_status_t status = read_file_if_present(sources, etc, "mcax-params.conf", SOURCE_SITE_FILE);
    if (status == MCAX_OK && home && *home)
        status = read_file_if_present(sources, home, ".mcax/params.conf", SOURCE_USER_FILE);
    if (status == MCAX_OK)
        status = read_environment(sources);
    if (status == MCAX_OK)
        status = read_caller_settings(sources, caller_settings);
    if (status == MCAX_OK)
        status = read_file_if_present(sources, etc, "mcax-params-override.conf", SOURCE_OVERRIDE_FILE);
    return status;
}

mcax_status_t sources_read_named(struct sources *sources, const char *const *paths, const char *origin)
{
    size_t count = 0;
    while (paths[count])
        count++;
    if (count > SOURCES_MAX_NAMED_FILES)
        return mcax_fail(MCAX_NO_RESOURCE, "%zu parameter files exceed the limit of %d; param_files was set by %s",
                         count, SOURCES_MAX_NAMED_FILES, origin);

    /* Read from right to left, because the later of two settings wins and the leftmost file must. */
    mcax_status_t status = MCAX_OK;
    while (status == MCAX_OK && count > 0)
        status = read_file(sources, paths[--count], SOURCE_NAMED_FILE, origin);
    return status;
}

const char *sources_file(const struct sources *sources, size_t index)
{
    const struct source_file *file = sources->files;
    for (; file && index > 0; index--)
        file = file->next;
    return file ? file->path : NULL;
}

const char *sources_describe(struct sources *sources, const struct setting *setting)
{
    if (!setting)
        return "default";
    if (setting->precedence == SOURCE_CALLER)
        return "settings (mcax_open or --mca)";
    if (setting->precedence == SOURCE_ENVIRONMENT)
        return arena_printf(sources->arena, "environment (%s)", setting->place);
    return arena_printf(sources->arena, "file (%s:%u)", setting->place, setting->line);
}
