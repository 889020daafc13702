/*
 * What every component has, whatever its framework: a descriptor, parameters, counters, errors and a log. As in Open
 * MPI, a framework is an interface (btl, accelerator, rcache or launch), a component is one implementation of it, and a
 * module is the state of one component in one context.
 *
 * A plugin is a file mcax_<framework>_<name>.so that links to libmcax and exports one constant descriptor,
 * mcax_<framework>_<name>_component. Each context reads the component's parameters, and then calls its `open`, its
 * `query` and finally its `close`.
 *
 * A process may have many contexts, so a component keeps its state in its module and not in globals. The exception is
 * state that describes the whole process, such as an accelerator's record of allocations; see accelerator.h.
 *
 * A struct that begins with `size` grows only at its end, and the fields that an older plugin lacks read as zero. The
 * ABI numbers change only for a change that cannot be made in that way.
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

/*
 * A parameter's type. Each comment gives the C type of the field that receives the value. Strings stay valid until the
 * component is closed.
 */
typedef enum {
    MCAX_PARAM_BOOL = 1, /* bool */
    MCAX_PARAM_INT,      /* int */
    MCAX_PARAM_SIZE,     /* size_t, in bytes */
    MCAX_PARAM_DURATION, /* int64_t, in nanoseconds */
    MCAX_PARAM_CHOICE,   /* int, an index into `choices` */
    MCAX_PARAM_STRING,   /* const char *, never NULL */
    MCAX_PARAM_PATH,     /* const char *, never NULL, with ~/ expanded */
    MCAX_PARAM_PATHS,    /* const char *const *, NULL-terminated, with ~/ expanded */
    MCAX_PARAM_LIST,     /* const char *, never NULL: "a,b" to use only those, or "^a,b" for all but those */
    MCAX_PARAM_RANGE     /* int[2]: the ends of "first-last", or a single number twice */
} mcax_param_type_t;

/* One parameter, as a row of a table that ends with {0}. Its full name is "<framework>_<component>_<name>". */
typedef struct {
    const char *name;
    mcax_param_type_t type;
    size_t offset;            /* of the field in the component's config struct */
    const char *default_text; /* the default, as text that is parsed like a user's value */
    int64_t min, max;         /* the allowed range, in the field's unit; a `max` of 0 means the type's maximum */
    const char *choices;      /* for MCAX_PARAM_CHOICE, a list such as "auto,native,messages" */
    int level;                /* who needs it: from 1, for every user, to 9, for developers */
    const char *help;
    const char *old_names; /* NULL, or former full names that still work, separated by commas */
    uint64_t reserved[2];
} mcax_param_t;

/* Each of these begins a row, for the parameter that is named after `field` of the struct type `config`. */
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
#define MCAX_RANGE_PARAM(config, field) MCAX_PARAM(MCAX_PARAM_RANGE, config, field)

/* One counter, as a row of a table that ends with {0}. Its full name is formed like a parameter's. */
typedef struct {
    const char *name, *help;
} mcax_counter_t;

/* ---- The descriptor ---- */

/* The core's handle for one component in one context. It is valid from before `open` until after `close`. */
typedef struct mcax_instance mcax_instance_t;

typedef struct {
    uint32_t size, core_abi, framework_abi;
    const char *framework, *name, *version;
    int priority;    /* the default of <framework>_<name>_priority; the highest wins */
    const void *ops; /* the framework's table, such as mcax_btl_ops_t; it begins with its own uint32_t size */

    const mcax_param_t *params;     /* may be NULL */
    size_t config_size;             /* of the struct that `params` fills */
    const mcax_counter_t *counters; /* may be NULL */

    /*
     * Creates the module, which every other call receives. `config` holds the parameters' values, and stays valid until
     * after `close`.
     */
    mcax_status_t (*open)(mcax_instance_t *instance, const void *config, void **module);
    /*
     * Optional. If the component cannot run here, it fails and says why; the component is then closed. It may also
     * change *priority, which takes effect unless the user has set the priority.
     */
    mcax_status_t (*query)(void *module, int *priority);
    /* Frees the module. */
    void (*close)(void *module);
} mcax_component_t;

/* Begins a descriptor's initialiser. Each framework's header wraps it, as in MCAX_BTL_COMPONENT(name). */
#define MCAX_COMPONENT(framework_name, abi, component_name)                              \
    .size = sizeof(mcax_component_t), .core_abi = MCAX_CORE_ABI, .framework_abi = (abi), \
    .framework = (framework_name), .name = (component_name)

/* Exports the descriptor from a plugin that is built with -fvisibility=hidden. */
#define MCAX_EXPORT __attribute__((visibility("default")))

/*
 * Adds a component that is linked into the application, for every context that is opened from now on. It is used in
 * place of a plugin of the same name. The descriptor must stay valid as long as the process. The set of frameworks is
 * closed, so a component of any other gives MCAX_INVALID.
 */
mcax_status_t mcax_add_component(const mcax_component_t *component);

/* ---- Services; any thread may call them ---- */

/*
 * Records an error message for this thread. Returns `status`. mcax_last_error() may be among the arguments, to add
 * context to an earlier message.
 *
 * A component may call it freely inside an operation, even for a failure that it then recovers from, and reads its own
 * message back from mcax_last_error. The application's mcax_last_error changes only if the application's own call then
 * fails with that message.
 */
mcax_status_t mcax_fail(mcax_status_t status, const char *format, ...) MCAX_PRINTF(2, 3);
/*
 * Records an error message with the text of errno. It is mcax_fail, but appends that text and derives the status from
 * errno. Returns MCAX_NO_RESOURCE if memory or descriptors have run out, and MCAX_SYSTEM otherwise.
 */
mcax_status_t mcax_fail_errno(const char *format, ...) MCAX_PRINTF(1, 2);

/* A line is written when its level is at most the parameter `verbose`. */
typedef enum { MCAX_LOG_WARNING, MCAX_LOG_INFO, MCAX_LOG_DEBUG, MCAX_LOG_TRACE } mcax_log_level_t;

/*
 * Logs one line, prefixed with the component's name. The line goes to the context's log callback if the application has
 * set one, with mcax_on_log or mcax_open_with_log, and otherwise to stderr. Control characters are escaped.
 */
void mcax_log(const mcax_instance_t *instance, mcax_log_level_t level, const char *format, ...) MCAX_PRINTF(3, 4);
/* Tells whether mcax_log would write a line of this level. Returns true if so. */
bool mcax_log_enabled(const mcax_instance_t *instance, mcax_log_level_t level);

/*
 * Tells whether the user selected this component by name. Returns true after a setting such as btl=ucx. A component
 * that would put off a costly start should then make it in `open` or `query`, so that a failure is reported by
 * mcax_open.
 */
bool mcax_is_named(const mcax_instance_t *instance);
/* Sets the words that follow "can run" in `mcax info`. It is only for `open` and `query`. The text is copied. */
void mcax_set_remark(mcax_instance_t *instance, const char *remark);

/*
 * Between these two calls, no descriptor that any thread opens gets the number 0, 1 or 2, even if the application has
 * closed those. Guards nest, and a different thread may end one. The core holds a guard during `open`, `query` and
 * `close`, during a btl's wire-up and jobs, and during a launcher's operations.
 *
 * mcax_unguard_stdio takes -1, or a descriptor that was made under the guard, and returns it. If the application has
 * closed a standard descriptor meanwhile and the new one has taken its number, it is moved first, and is then
 * close-on-exec. Both preserve errno, unless that move fails and gives -1.
 */
void mcax_guard_stdio(void);
int mcax_unguard_stdio(int fd);
/* Evaluates a call that returns a new descriptor or -1, under a guard: `fd = MCAX_NEW_FD(eventfd(0, EFD_CLOEXEC))`. */
#define MCAX_NEW_FD(call) (mcax_guard_stdio(), mcax_unguard_stdio(call))

/* The operations and the module of another component in the same context. `ops` is NULL if none was found. */
typedef struct {
    const void *ops;
    void *module;
} mcax_module_t;

/*
 * Finds another component of the same context. Returns the framework's selected component of that name or, if `name` is
 * NULL, the one with the highest priority. Frameworks open in the order accelerator, rcache, btl, launch, and close in
 * reverse. So a component may use those of an earlier framework, from its `open` until its `close`.
 */
mcax_module_t mcax_find_module(const mcax_instance_t *instance, const char *framework, const char *name);

/*
 * Gives the component's counters. Returns an array in the order of its table. Change them only with mcax_count and
 * mcax_count_locked.
 */
uint64_t *mcax_counters(mcax_instance_t *instance);

/* Adds to a counter atomically. */
static inline void mcax_count(uint64_t *counter, int64_t change)
{
    __atomic_fetch_add(counter, (uint64_t)change, __ATOMIC_RELAXED);
}

/*
 * Adds to a counter that only one thread at a time changes. It is a cheaper mcax_count, for use under the context's
 * lock.
 */
static inline void mcax_count_locked(uint64_t *counter, int64_t change)
{
    __atomic_store_n(counter, __atomic_load_n(counter, __ATOMIC_RELAXED) + (uint64_t)change, __ATOMIC_RELAXED);
}

#ifdef __cplusplus
}
#endif

#endif
