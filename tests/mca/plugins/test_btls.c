/* The test components; test_btls.h says how they are used. */
#include "test_btls.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

const struct alpha_config *alpha_config;
mcax_instance_t *alpha_instance;

void record_event(const char *event, const char *name)
{
    int fd = open("events", O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd >= 0) {
        dprintf(fd, "%s %s\n", event, name);
        close(fd);
    }
}

/* ---- A btl that accepts or declines a peer, and carries no packets ---- */

struct module {
    const char *name, *declines_because;
    int idle_fd;
};

static mcax_status_t connect_peer(void *opened, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                                  mcax_btl_connection_t *connection)
{
    (void)peer, (void)info;
    struct module *module = opened;
    if (*module->declines_because)
        return mcax_fail(MCAX_UNSUPPORTED, "%s", module->declines_because);
    connection->endpoint = module;
    connection->max_send_size = connection->eager_limit = MCAX_BTL_MIN_SEND_SIZE;
    return MCAX_OK;
}

static void disconnect_peer(void *endpoint)
{
    (void)endpoint;
}

static mcax_status_t send_packet(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                                 size_t size)
{
    (void)endpoint, (void)lane, (void)header, (void)data, (void)size;
    return mcax_fail(MCAX_UNSUPPORTED, "a test btl carries no packets");
}

static bool progress(void *module)
{
    (void)module;
    return false;
}

static mcax_status_t arm(void *module, mcax_btl_wake_t wake, int *fd)
{
    (void)wake;
    *fd = ((struct module *)module)->idle_fd;
    return MCAX_OK;
}

#define REQUIRED_OPS \
    .connect = connect_peer, .disconnect = disconnect_peer, .send = send_packet, .progress = progress, .arm = arm

const mcax_btl_ops_t test_btl_ops = {.size = sizeof(mcax_btl_ops_t), REQUIRED_OPS};

static mcax_status_t open_module(const char *name, const char *declines_because, void **opened)
{
    struct module *module = malloc(sizeof(*module));
    if (!module)
        return mcax_fail_errno("cannot open %s", name);
    *module = (struct module){name, declines_because, eventfd(0, EFD_CLOEXEC)};
    *opened = module;
    record_event("open", name);
    return MCAX_OK;
}

static void close_module(void *opened)
{
    struct module *module = opened;
    record_event("close", module->name);
    mcax_fail(MCAX_SYSTEM, "a failure while closing, which nobody should see");
    close(module->idle_fd);
    free(module);
}

#define TEST_BTL(btl_name) MCAX_EXPORT const mcax_component_t mcax_btl_##btl_name##_component

/* ---- alpha: every type of parameter, and counters ---- */

#define ALPHA(kind, field) MCAX_PARAM(MCAX_PARAM_##kind, struct alpha_config, field)

static const mcax_param_t alpha_params[] = {
    {ALPHA(BOOL, flag), .default_text = "true", .level = 1, .help = "A flag."},
    {ALPHA(INT, count), .default_text = "7", .min = -100, .level = 3, .help = "A count."},
    {ALPHA(SIZE, size), .default_text = "16k", .level = 4, .help = "A size.",
     .old_names = "btl_alpha_bytes,btl_first_size"},
    {ALPHA(SIZE, window), .default_text = "1k", .min = 64, .max = 1 << 24, .level = 5, .help = "A bounded size."},
    {ALPHA(DURATION, delay), .default_text = "1s", .level = 5, .help = "A duration."},
    {ALPHA(CHOICE, mode), .default_text = "auto", .choices = "auto,native,messages", .level = 6, .help = "A choice."},
    {ALPHA(STRING, text), .default_text = "unset", .level = 7, .help = "A string."},
    {ALPHA(PATH, folder), .default_text = "", .level = 8, .help = "A path."},
    {ALPHA(PATHS, search), .default_text = "", .level = 9, .help = "Paths."},
    {0},
};

static const mcax_counter_t alpha_counters[] = {{"apples", "Apples counted."}, {"pears", "Pears counted."}, {0}};

static mcax_status_t open_alpha(mcax_instance_t *instance, const void *config, void **module)
{
    __atomic_store_n(&alpha_config, config, __ATOMIC_RELAXED);
    __atomic_store_n(&alpha_instance, instance, __ATOMIC_RELAXED);
    return open_module("alpha", "", module);
}

TEST_BTL(alpha) = {
    MCAX_BTL_COMPONENT("alpha"), .version = "1.2.3",     .priority = 30,
    .ops = &test_btl_ops,        .params = alpha_params, .config_size = sizeof(struct alpha_config),
    .counters = alpha_counters,  .open = open_alpha,     .close = close_module,
};

/* ---- beta and gamma: their parameters choose how `open`, `query` and `connect` fail ---- */

struct script {
    int open_status, query_status, query_priority;
    const char *reason, *decline;
};

static const mcax_param_t script_params[] = {
    {MCAX_INT_PARAM(struct script, open_status), .default_text = "0", .min = -100},
    {MCAX_INT_PARAM(struct script, query_status), .default_text = "0", .min = -100},
    {MCAX_INT_PARAM(struct script, query_priority), .default_text = "0"},
    {MCAX_STRING_PARAM(struct script, reason), .default_text = "the driver is away"},
    {MCAX_STRING_PARAM(struct script, decline), .default_text = ""},
    {0},
};

/* Passes the configuration from a component's `open` to its `query`, which runs next in the same thread. */
static _Thread_local const struct script *opening;

static mcax_status_t scripted_result(int status)
{
    return status != MCAX_OK && *opening->reason ? mcax_fail(status, "%s", opening->reason) : status;
}

static mcax_status_t open_scripted(const char *name, const struct script *script, void **module)
{
    opening = script;
    return script->open_status != MCAX_OK ? scripted_result(script->open_status)
                                          : open_module(name, script->decline, module);
}

static mcax_status_t open_beta(mcax_instance_t *instance, const void *config, void **module)
{
    (void)instance;
    return open_scripted("beta", config, module);
}

static mcax_status_t open_gamma(mcax_instance_t *instance, const void *config, void **module)
{
    (void)instance;
    return open_scripted("gamma", config, module);
}

static mcax_status_t query_scripted(void *module, int *priority)
{
    record_event("query", ((struct module *)module)->name);
    if (opening->query_priority)
        *priority = opening->query_priority;
    return scripted_result(opening->query_status);
}

#define SCRIPTED                                                                                         \
    .priority = 20, .ops = &test_btl_ops, .params = script_params, .config_size = sizeof(struct script), \
    .query = query_scripted, .close = close_module

TEST_BTL(beta) = {MCAX_BTL_COMPONENT("beta"), SCRIPTED, .open = open_beta};
TEST_BTL(gamma) = {MCAX_BTL_COMPONENT("gamma"), SCRIPTED, .open = open_gamma};

/* ---- Components built against older and newer headers, with shorter and longer structs ---- */

static mcax_status_t open_plain(mcax_instance_t *instance, const void *config, void **module)
{
    (void)instance, (void)config;
    return open_module("plain", "", module);
}

#define PLAIN .open = open_plain, .close = close_module

static void must_not_be_called(void *module, bool is_polling)
{
    (void)module, (void)is_polling;
    abort();
}

static const mcax_btl_ops_t older_ops = {
    .size = offsetof(mcax_btl_ops_t, blob), REQUIRED_OPS, .attend = must_not_be_called};

TEST_BTL(older) = {MCAX_BTL_COMPONENT("older"), PLAIN, .ops = &older_ops};

static const struct newer_ops {
    mcax_btl_ops_t known;
    char unknown[4096];
} newer_ops = {{.size = sizeof(struct newer_ops), REQUIRED_OPS}, "more"};

MCAX_EXPORT const struct newer_component {
    mcax_component_t known;
    char unknown[4096];
} mcax_btl_newer_component = {
    {sizeof(struct newer_component), MCAX_CORE_ABI, MCAX_BTL_ABI, "btl", "newer", PLAIN, .ops = &newer_ops}, "more"};

/* ---- Faulty components, which the library must refuse ---- */

#define HEAD(size, core_abi, btl_abi, name) size, core_abi, btl_abi, "btl", name, PLAIN, .ops = &test_btl_ops

TEST_BTL(futurecore) = {HEAD(sizeof(mcax_component_t), 99, MCAX_BTL_ABI, "futurecore")};
TEST_BTL(futurebtl) = {HEAD(sizeof(mcax_component_t), MCAX_CORE_ABI, 98, "futurebtl")};
TEST_BTL(stunted) = {HEAD(12, MCAX_CORE_ABI, MCAX_BTL_ABI, "stunted")};
TEST_BTL(renamed) = {MCAX_BTL_COMPONENT("original"), PLAIN, .ops = &test_btl_ops};
TEST_BTL(self) = {MCAX_BTL_COMPONENT("self"), PLAIN, .ops = &test_btl_ops};
TEST_BTL(tableless) = {MCAX_BTL_COMPONENT("tableless"), PLAIN};

static const mcax_btl_ops_t armless_ops = {.size = offsetof(mcax_btl_ops_t, arm), REQUIRED_OPS};
TEST_BTL(armless) = {MCAX_BTL_COMPONENT("armless"), PLAIN, .ops = &armless_ops};

#define WITH_PARAMS(btl_name, ...)                                                                                \
    static const mcax_param_t btl_name##_params[] = {__VA_ARGS__, {0}};                                           \
    TEST_BTL(btl_name) = {MCAX_BTL_COMPONENT(#btl_name), PLAIN, .ops = &test_btl_ops, .config_size = sizeof(int), \
                          .params = btl_name##_params}

WITH_PARAMS(baddefault, {.name = "count", .type = MCAX_PARAM_INT, .default_text = "many"});
WITH_PARAMS(badoffset, {.name = "count", .type = MCAX_PARAM_INT, .offset = 1, .default_text = "1"});
WITH_PARAMS(badtype, {.name = "count", .type = (mcax_param_type_t)77, .default_text = "1"});
WITH_PARAMS(badname, {.name = "priority", .type = MCAX_PARAM_INT, .default_text = "1"});
