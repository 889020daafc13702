/*
 * What every component has, whatever its framework: a descriptor, parameters, counters, errors and a log.
 *
 * A plugin is a file mcax_<framework>_<name>.so that links to libmcax and exports one constant descriptor,
 * mcax_<framework>_<name>_component. Each context takes it through register (its parameters are read), open,
 * query and close. A component keeps its state in its module, never in globals: a process may have many contexts.
 *
 * Structs that begin with `size` grow only at the end, and what an older plugin lacks reads as zero. The ABI
 * numbers change only when that is not enough.
 */
#ifndef MCAX_COMPONENT_H
#define MCAX_COMPONENT_H

#include <mcax.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MCAX_CORE_ABI 1

#define MCAX_PRINTF(text, first) __attribute__((format(printf, text, first)))

/* ---- Parameters ---- */

/* The comment gives the type of the field that receives the value. Strings live until the component is closed. */
typedef enum {
    MCAX_PARAM_BOOL = 1, /* bool */
    MCAX_PARAM_INT,      /* int */
    MCAX_PARAM_SIZE,     /* size_t, in bytes */
    MCAX_PARAM_DURATION, /* int64_t, in nanoseconds */
    MCAX_PARAM_CHOICE,   /* int, an index into `choices` */
    MCAX_PARAM_STRING,   /* const char *, never NULL */
    MCAX_PARAM_PATH,     /* const char *, never NULL, with ~/ expanded */
    MCAX_PARAM_PATHS,    /* const char *const *, NULL-terminated, with ~/ expanded */
    MCAX_PARAM_LIST      /* const char *, never NULL: "a,b" to use only those, or "^a,b" for all but those */
} mcax_param_type_t;

/* One row of a table that ends with {0}. Users see `name` behind "<framework>_<component>_". */
typedef struct {
    const char *name;
    mcax_param_type_t type;
    size_t offset;            /* of the field in the component's config struct */
    const char *default_text; /* parsed as a user's value is */
    int64_t min, max;         /* in the field's unit; a `max` of 0 means the type's own */
    const char *choices;      /* "auto,native,messages" */
    int level;                /* from 1, which every user meets, to 9 */
    const char *help;
    const char *old_names; /* whole names, with commas between */
    uint64_t reserved[2];
} mcax_param_t;

#define MCAX_PARAM(kind, config, field) .name = #field, .type = (kind), .offset = offsetof(config, field)
#define MCAX_BOOL_PARAM(config, field) MCAX_PARAM(MCAX_PARAM_BOOL, config, field)
#define MCAX_INT_PARAM(config, field) MCAX_PARAM(MCAX_PARAM_INT, config, field)
#define MCAX_SIZE_PARAM(config, field) MCAX_PARAM(MCAX_PARAM_SIZE, config, field)
#define MCAX_DURATION_PARAM(config, field) MCAX_PARAM(MCAX_PARAM_DURATION, config, field)
#define MCAX_CHOICE_PARAM(config, field) MCAX_PARAM(MCAX_PARAM_CHOICE, config, field)
#define MCAX_STRING_PARAM(config, field) MCAX_PARAM(MCAX_PARAM_STRING, config, field)
#define MCAX_PATH_PARAM(config, field) MCAX_PARAM(MCAX_PARAM_PATH, config, field)
#define MCAX_PATHS_PARAM(config, field) MCAX_PARAM(MCAX_PARAM_PATHS, config, field)
#define MCAX_LIST_PARAM(config, field) MCAX_PARAM(MCAX_PARAM_LIST, config, field)

/* One row of a table that ends with {0}, named as parameters are. */
typedef struct {
    const char *name, *help;
} mcax_counter_t;

/* ---- The descriptor ---- */

/* One component in one context. It lives from before `open` until after `close`. */
typedef struct mcax_instance mcax_instance_t;

typedef struct {
    uint32_t size, core_abi, framework_abi;
    const char *framework, *name, *version;
    int priority;    /* the default of <framework>_<name>_priority; the highest wins */
    const void *ops; /* the framework's table, such as mcax_btl_ops_t; it begins with its own uint32_t size */

    const mcax_param_t *params;     /* may be NULL */
    size_t config_size;             /* of the struct that `params` fills */
    const mcax_counter_t *counters; /* may be NULL */

    /* Makes the module that every other call receives. `config` lives until after `close`. */
    mcax_status_t (*open)(mcax_instance_t *instance, const void *config, void **module);
    /*
     * Optional. Fails, with the reason, where the component cannot run; it is then closed. It may change
     * *priority, which counts unless the user has set one.
     */
    mcax_status_t (*query)(void *module, int *priority);
    void (*close)(void *module);
} mcax_component_t;

/* Begins a descriptor. Each framework's header wraps it, as in MCAX_BTL_COMPONENT(name). */
#define MCAX_COMPONENT(framework_name, abi, component_name)                              \
    .size = sizeof(mcax_component_t), .core_abi = MCAX_CORE_ABI, .framework_abi = (abi), \
    .framework = (framework_name), .name = (component_name)

/* Marks the descriptor, for plugins built with -fvisibility=hidden. */
#define MCAX_EXPORT __attribute__((visibility("default")))

/*
 * Offers a component that is linked into the application to every context opened from now on. It outranks a
 * plugin of the same name, and must last as long as the process.
 */
mcax_status_t mcax_add_component(const mcax_component_t *component);

/* ---- Services; any thread may call them ---- */

/* Sets this thread's mcax_last_error, which may be among the arguments, and returns `status`. */
mcax_status_t mcax_fail(mcax_status_t status, const char *format, ...) MCAX_PRINTF(2, 3);
/* The same, followed by errno's text. Exhausted memory or descriptors give MCAX_NO_RESOURCE, all else MCAX_SYSTEM. */
mcax_status_t mcax_fail_errno(const char *format, ...) MCAX_PRINTF(1, 2);

/* A line is written when its level is at most the parameter `verbose`. */
typedef enum { MCAX_LOG_WARNING, MCAX_LOG_INFO, MCAX_LOG_DEBUG, MCAX_LOG_TRACE } mcax_log_level_t;

/* One line on stderr, under the component's name. Control characters are escaped. */
void mcax_log(const mcax_instance_t *instance, mcax_log_level_t level, const char *format, ...) MCAX_PRINTF(3, 4);
bool mcax_log_enabled(const mcax_instance_t *instance, mcax_log_level_t level);

/* Whether the user has asked for this component by name, so that it should fail now rather than later. */
bool mcax_is_named(const mcax_instance_t *instance);

/* Another component of the same context. `ops` is NULL if there is none such. */
typedef struct {
    const void *ops;
    void *module;
} mcax_module_t;

/*
 * The selected component of that name, or with NULL the first. Frameworks open in the order accelerator, rcache, btl,
 * launch, and close in reverse; a component may use those of an earlier one.
 */
mcax_module_t mcax_find_module(const mcax_instance_t *instance, const char *framework, const char *name);

/* The component's counters, in the order of its table. Change them with mcax_count. */
uint64_t *mcax_counters(mcax_instance_t *instance);

static inline void mcax_count(uint64_t *counter, int64_t change)
{
    __atomic_fetch_add(counter, (uint64_t)change, __ATOMIC_RELAXED);
}

/* Cheaper, for a counter that only one thread at a time changes. */
static inline void mcax_count_locked(uint64_t *counter, int64_t change)
{
    __atomic_store_n(counter, __atomic_load_n(counter, __ATOMIC_RELAXED) + (uint64_t)change, __ATOMIC_RELAXED);
}

#ifdef __cplusplus
}
#endif

#endif
