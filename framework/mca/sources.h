/*
 * Collects every name=value setting from the parameter files, the environment and mcax_open, with its origin and
 * precedence. The settings are only text here; registry.c matches them to parameters.
 */
#ifndef MCA_SOURCES_H
#define MCA_SOURCES_H

#include "mca/arena.h"
#include "mca/rejections.h"

/* The sources, from the lowest precedence to the highest. Named files are those that param_files lists. */
enum precedence {
    SOURCE_SITE_FILE,
    SOURCE_USER_FILE,
    SOURCE_NAMED_FILE,
    SOURCE_ENVIRONMENT,
    SOURCE_CALLER, /* the settings passed to mcax_open */
    SOURCE_OVERRIDE_FILE,
};

enum { SOURCES_MAX_NAMED_FILES = 32 };

struct setting {
    const char *name; /* in lower case, without MCAX_ or MCAX_MCA_ */
    const char *value;
    /* In a file that release 0.1 could read: the value with the -x options that follow it on its line. Otherwise NULL.
     */
    const char *value_with_options;
    enum precedence precedence;
    const char *place; /* a file's path, or a variable's name */
    unsigned line;
    bool is_claimed; /* it names a parameter, even if another setting overrides it */
    struct setting *prev, *next;
};

struct sources {
    struct arena *arena;
    struct rejections *rejections; /* see struct mca_plan */
    struct setting *settings;      /* of two with the same precedence, the later wins */
    /* These two are only reported. The first has OMPI_MCA_* without that prefix, the second "-x NAME=value" as written.
     */
    struct setting *open_mpi_variables, *exports;
    struct source_file *files;
};

/* Reads every source except the named files, which can be read only once the value of param_files is known. */
mcax_status_t sources_read(struct sources *sources, const char *etc, const char *const *caller_settings);
/* `origin` is the source of that value, for error messages. */
mcax_status_t sources_read_named(struct sources *sources, const char *const *paths, const char *origin);

/* The files that were read, from the highest precedence down. Returns NULL past the last. */
const char *sources_file(const struct sources *sources, size_t index);
/* Describes a setting's origin, such as "file (/etc/site.conf:3)". A NULL setting gives "default". */
const char *sources_describe(struct sources *sources, const struct setting *setting);

#endif
