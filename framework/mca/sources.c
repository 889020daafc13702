/* Reads settings from the parameter files, the MCAX_* environment variables and the arguments of mcax_open. */
#include "mca/sources.h"
#include "mca/param_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utlist.h>

struct source_file {
    struct sources *sources;
    const char *path;
    enum precedence precedence;
    struct source_file *next;
};

static mcax_status_t add_setting(struct sources *sources, struct slice name, struct slice value, struct setting origin)
{
    if (slice_take(&name, "MCAX_"))
        slice_take(&name, "MCA_");

    struct setting *setting = arena_alloc(sources->arena, sizeof(*setting) + slice_length(name) + 1);
    if (!setting)
        return arena_failure();
    char *lower_name = (char *)(setting + 1);
    for (size_t i = 0; i < slice_length(name); i++)
        lower_name[i] = text_lower(name.start[i]);

    *setting = origin;
    setting->name = lower_name;
    setting->value = slice_copy(sources->arena, value);
    DL_APPEND(sources->settings, setting);
    return arena_status(sources->arena);
}

static mcax_status_t add_line(void *arg, struct slice name, struct slice value, unsigned line)
{
    const struct source_file *file = arg;
    return add_setting(file->sources, name, value,
                       (struct setting){.precedence = file->precedence, .place = file->path, .line = line});
}

static mcax_status_t read_file(struct sources *sources, const char *path, enum precedence precedence)
{
    struct source_file *file = arena_alloc(sources->arena, sizeof(*file));
    if (!file)
        return arena_failure();

    struct source_file **position = &sources->files;
    while (*position && (*position)->precedence > precedence)
        position = &(*position)->next;
    *file = (struct source_file){.sources = sources, .path = path, .precedence = precedence, .next = *position};
    *position = file;
    return param_file_read(path, add_line, file);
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
    return read_file(sources, path, precedence);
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

/* MCAX_TEST_* variables are not settings: they are reserved for the test suites of mcax and of components. */
static bool is_our_variable(const char *variable)
{
    struct slice start = {variable, variable + strnlen(variable, sizeof("MCAX_TEST_"))};
    return slice_take(&start, "MCAX_") && !slice_take(&start, "TEST_");
}

static mcax_status_t read_environment(struct sources *sources)
{
    mcax_status_t status = MCAX_OK;
    for (char **variable = environ; status == MCAX_OK && variable && *variable; variable++) {
        struct slice name, value;
        if (is_our_variable(*variable) && split_assignment(*variable, &name, &value))
            status = add_setting(
                sources, name, value,
                (struct setting){.precedence = SOURCE_ENVIRONMENT, .place = slice_copy(sources->arena, name)});
    }
    return status;
}

static mcax_status_t read_caller_settings(struct sources *sources, const char *const *settings)
{
    mcax_status_t status = MCAX_OK;
    for (; status == MCAX_OK && settings && *settings; settings++) {
        struct slice name, value;
        if (!split_assignment(*settings, &name, &value))
            return mcax_fail(MCAX_INVALID, "the setting \"%.200s\" is not of the form name=value", *settings);
        status = add_setting(sources, name, value, (struct setting){.precedence = SOURCE_CALLER});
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

mcax_status_t sources_read_named(struct sources *sources, const char *const *paths)
{
    size_t count = 0;
    while (paths[count])
        count++;
    if (count > SOURCES_MAX_NAMED_FILES)
        return mcax_fail(MCAX_NO_RESOURCE, "%zu parameter files exceed the limit of %d", count,
                         SOURCES_MAX_NAMED_FILES);

    /* Read from right to left, because the later of two settings wins and the leftmost file must. */
    mcax_status_t status = MCAX_OK;
    while (status == MCAX_OK && count > 0)
        status = read_file(sources, paths[--count], SOURCE_NAMED_FILE);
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
