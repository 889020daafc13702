/* Everything that anybody has set, with where it came from and how it ranks. Nothing here knows a parameter. */
#ifndef MCA_SOURCES_H
#define MCA_SOURCES_H

#include "mca/arena.h"

/* Lowest first. */
enum rank { RANK_SITE_FILE, RANK_USER_FILE, RANK_NAMED_FILE, RANK_ENVIRONMENT, RANK_CALLER, RANK_OVERRIDE_FILE };

enum { SOURCES_MAX_NAMED_FILES = 32 };

struct setting {
    const char *name; /* in lower case, without MCAX_ or MCAX_MCA_ */
    const char *value;
    enum rank rank;
    const char *place; /* a file's path, or a variable's name */
    unsigned line;
    bool is_claimed; /* by a parameter, even if another setting outranks it */
    struct setting *prev, *next;
};

struct sources {
    struct arena *arena;
    struct setting *settings; /* among those of one rank, the later wins */
    struct source_file *files;
};

/* Reads every source but the named files, which any of these can name. */
mcax_status_t sources_read(struct sources *sources, const char *etc, const char *const *caller_settings);
mcax_status_t sources_read_named(struct sources *sources, const char *const *paths);

/* The files that were read, highest first; NULL past the last. */
const char *sources_file(const struct sources *sources, size_t index);
/* Such as "file (/etc/site.conf:3)". NULL stands for the default. */
const char *sources_describe(struct sources *sources, const struct setting *setting);

#endif
