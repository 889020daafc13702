/* Reads UCX's settings, and changes them: for the network, for speed, and so that revocation holds. */
#include "settings.h"

#include "gpu_modules.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_VARIABLE = 80 };
/* With a prefix that no variable has, UCX lists its built-in defaults. */
#define UNUSED_PREFIX "UCXBUILTIN_"

/* ---- Reading ---- */

/* No release number tells reliably, so this tries a setting of the transport `self`, which every UCX has. */
static bool takes_own_prefix(const uct_component_h *components, unsigned count)
{
    bool is_taken = false;
    for (unsigned i = 0; i < count && !is_taken; i++) {
        uct_md_config_t *config;
        uct_component_attr_t component = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        if (uct.component_query(components[i], &component) != UCS_OK || strcmp(component.name, "self") != 0 ||
            uct.md_config_read(components[i], NULL, NULL, &config) != UCS_OK)
            continue;
        is_taken = uct.config_modify(config, "SELF_NUM_DEVICES", "1") == UCS_OK;
        uct.config_release(config);
    }
    return is_taken;
}

/* UCX shows what it has found in its files only by printing it. */
static char *list_settings(const char *prefix)
{
    char *text = NULL;
    size_t size;
    FILE *memory_file = open_memstream(&text, &size);
    if (!memory_file)
        return NULL;
    ucs.print_all_opts(memory_file, prefix, UCS_CONFIG_PRINT_CONFIG, ucs.config_global_list, NULL);
    const bool is_whole = !ferror(memory_file);
    if (fclose(memory_file) == 0 && is_whole)
        return text;
    free(text);
    return NULL;
}

/* Listing the components loads UCX's modules, which bring their own settings. */
static mcax_status_t read_with_modules(struct settings *settings)
{
    uct_component_h *components;
    unsigned count;
    mcax_status_t status = ucx_check(uct.query_components(&components, &count), "cannot list UCX's transports");
    if (status != MCAX_OK)
        return status;
    settings->takes_own_prefix = takes_own_prefix(components, count);
    uct.release_component_list(components);
    return ucx_check(ucp.config_read(NULL, NULL, &settings->config), "cannot read the UCX_* variables or ucx.conf");
}

mcax_status_t settings_read(struct settings *settings, const mcax_instance_t *instance)
{
    *settings = (struct settings){.instance = instance};
    modules_enter(false);
    mcax_status_t status = read_with_modules(settings);
    if (status == MCAX_OK) {
        settings->listing = list_settings("UCX_");
        settings->defaults = list_settings(UNUSED_PREFIX);
    }
    modules_leave();
    if (status != MCAX_OK || (settings->defaults && settings->listing && strstr(settings->listing, "UCX_TLS=")))
        return status;
    settings_release(settings);
    return mcax_fail(MCAX_NO_RESOURCE, "out of memory while reading UCX's settings");
}

void settings_release(struct settings *settings)
{
    ucp.config_release(settings->config);
    free(settings->listing);
    free(settings->defaults);
}

struct value {
    const char *text; /* not terminated; NULL if this release has no such setting */
    int length;
    bool is_users;
};

static struct value find_in(const char *listing, const char *prefix, const char *name)
{
    char marker[MAX_VARIABLE];
    const int length = snprintf(marker, sizeof marker, "%s%s=", prefix, name);
    const char *found = strstr(listing, marker);
    return found ? (struct value){found + length, .length = (int)strcspn(found + length, "\n")} : (struct value){0};
}

static bool is_in_environment(const char *name)
{
    char variable[MAX_VARIABLE];
    snprintf(variable, sizeof variable, "UCX_%s", name);
    return getenv(variable) != NULL;
}

/* A value from ucx.conf, or one inherited from a more general variable, shows only by differing from the default. */
static struct value find_value(const struct settings *settings, const char *name)
{
    struct value value = find_in(settings->listing, "UCX_", name);
    const struct value usual = find_in(settings->defaults, UNUSED_PREFIX, name);
    const bool differs = value.text && usual.text &&
                         (value.length != usual.length || memcmp(value.text, usual.text, (size_t)value.length) != 0);
    value.is_users = differs || (value.text && is_in_environment(name));
    return value;
}

static bool is_value(struct value value, const char *text)
{
    return value.text && strlen(text) == (size_t)value.length && strncmp(value.text, text, strlen(text)) == 0;
}

/* Returns false when out of memory. */
static bool copy_file_list(const struct settings *settings, const char *name, char **list)
{
    const struct value value = find_value(settings, name);
    const bool is_in_file = value.is_users && !is_in_environment(name);
    *list = is_in_file ? strndup(value.text, (size_t)value.length) : NULL;
    return *list || !is_in_file;
}

mcax_status_t settings_copy_file_lists(const struct settings *settings, struct user_lists *lists)
{
    *lists = (struct user_lists){0};
    if (copy_file_list(settings, "NET_DEVICES", &lists->net_devices) &&
        copy_file_list(settings, "TLS", &lists->transports))
        return MCAX_OK;
    user_lists_free(lists);
    return mcax_fail(MCAX_NO_RESOURCE, "out of memory while reading UCX's settings");
}

/* ---- Changing ---- */

/*
 * Older releases know the settings of TCP and of RDMA devices only without their prefix, newer ones only with it, and
 * the wrong spelling gives a warning later.
 */
static ucs_status_t modify(const struct settings *settings, const char *name, const char *value)
{
    const bool has_own_prefix = strncmp(name, "TCP_", 4) == 0 || strncmp(name, "IB_", 3) == 0;
    return ucp.config_modify(settings->config,
                             has_own_prefix && !settings->takes_own_prefix ? strchr(name, '_') + 1 : name, value);
}

void settings_suggest(struct settings *settings, const char *name, const char *value)
{
    const struct value old = find_value(settings, name);
    if (old.text && !old.is_users)
        modify(settings, name, value);
}

mcax_status_t settings_force(struct settings *settings, const char *name, const char *value, const char *reason)
{
    const struct value old = find_value(settings, name);
    if (!old.text || is_value(old, value))
        return MCAX_OK;
    if (old.is_users && !settings->is_quiet)
        mcax_log(settings->instance, MCAX_LOG_WARNING, "ignoring UCX_%s=%.*s in mcax's own UCX context, because %s",
                 name, old.length, old.text, reason);
    const ucs_status_t result = modify(settings, name, value);
    return result == UCS_OK ? MCAX_OK
                            : mcax_fail(MCAX_SYSTEM, "UCX refuses UCX_%s=%s (%s), without which %s", name, value,
                                        ucp.status_string(result), reason);
}

/* ---- Revocation ---- */

static const char outlives[] = "a key could outlive the deregistration of its memory";

/*
 * A peer that does not answer is cut off by ucp_mem_unmap. That holds only if the call destroys the adapter's key, if
 * that key covers nothing but the region, and if every put and get is checked against it.
 */
static mcax_status_t keep_revocation(struct settings *settings, const struct network *network)
{
    static const char widens[] = "a key could cover more than the memory that was registered";
    static const char bypasses[] = "puts and gets could bypass the adapter's check of their key";
    const bool has_rdma = network->rdma_ports > 0;
    const struct {
        bool applies;
        const char *name, *value, *reason;
    } rules[] = {
        /* The other methods are a cache, and on-demand paging with one key for the whole address space. */
        {has_rdma, "IB_REG_METHODS", "direct", outlives},
        {true, "GVA_ENABLE", "off", widens},
        {true, "MEMTYPE_REG_WHOLE_ALLOC_TYPES", "", widens},
        /* Either could make UCX emulate a put with a message, which the target's CPU then carries out. */
        {has_rdma, "PREFER_OFFLOAD", "y", bypasses},
        {has_rdma, "PROTOS", "all", bypasses},
        /* TCP, and cma, xpmem or cuda_ipc within a machine, could otherwise be a rail beside the adapter. */
        {has_rdma && network->has_tcp, "TCP_PUT_ENABLE", "n", bypasses},
        {has_rdma, "SHM_DEVICES", "", bypasses},
    };
    mcax_status_t status = MCAX_OK;
    for (size_t i = 0; i < sizeof rules / sizeof *rules && status == MCAX_OK; i++)
        if (rules[i].applies)
            status = settings_force(settings, rules[i].name, rules[i].value, rules[i].reason);
    return status;
}

/* ---- Defaults ---- */

static void suggest_for_tcp(struct settings *settings, const struct network *network)
{
    /* A blocking connect to an unreachable machine would hold the context's lock for minutes. */
    settings_suggest(settings, "TCP_CONN_NB", "y");
    /* Later releases skip a bridge unless they are told. */
    if (network->follows_link)
        settings_suggest(settings, "TCP_BRIDGE_ENABLE", "y");
    if (network->prefers_ipv6)
        settings_suggest(settings, "TCP_AF_PRIO", "inet6,inet");
}

/* Changes a setting that all RDMA transports inherit, such as IB_RX_QUEUE_LEN, unless the user has set it for any. */
static void suggest_for_all_verbs(struct settings *settings, const char *name, const char *value)
{
    static const char *const transports[] = {"RC_VERBS", "RC_MLX5", "DC_MLX5", "UD_VERBS", "UD_MLX5", "SRD"};
    bool is_users = is_in_environment(name);
    for (size_t i = 0; i < sizeof transports / sizeof *transports; i++) {
        char own_name[MAX_VARIABLE];
        snprintf(own_name, sizeof own_name, "%s%s", transports[i], name + strlen("IB"));
        is_users |= find_value(settings, own_name).is_users;
    }
    if (!is_users)
        ucp.config_modify(settings->config, name, value);
}

static void suggest_for_rdma(struct settings *settings, const struct network *network)
{
    settings_suggest(settings, "MAX_RMA_RAILS", "2");
    settings_suggest(settings, "MAX_COMPONENT_MDS", "32"); /* the largest machines have that many adapters */

    /*
     * UCX chooses a protocol as if it had to register the local buffer each time, even when it is given a handle, and
     * so would copy gets of up to megabytes, on one rail. Each of our puts and gets has a handle, and packets need
     * none.
     */
    settings_suggest(settings, "IB_MEM_REG_OVERHEAD", "0ns");
    settings_suggest(settings, "IB_MEM_REG_GROWTH", "0ns");

    /*
     * With relaxed ordering, a put's writes may pass each other on the PCI bus. An adapter's completion entries stay
     * strictly ordered, so the packet that announces a put still arrives behind its data, but only if the same adapter
     * receives both.
     */
    if (network->rdma_ports == 1)
        settings_suggest(settings, "IB_PCI_RELAXED_ORDERING", "try");

    /*
     * Each worker pins a queue of 8 KiB receive buffers for each transport on each port, and UCX would allocate 4,096
     * at once. Its flow control lets a peer fill only 512. Smaller steps keep a transport that stays idle at one step.
     */
    suggest_for_all_verbs(settings, "IB_RX_QUEUE_LEN", "1024");
    suggest_for_all_verbs(settings, "IB_RX_BUFS_GROW", "224");
    suggest_for_all_verbs(settings, "IB_TX_BUFS_GROW", "224");
}

/*
 * Our eps ask for peer error handling, so by default UCX does not use its shared-memory transports for them. That suits
 * us, since those cannot wake a peer in another container. They are enabled only if there is no other transport.
 */
static void allow_shared_memory(struct settings *settings)
{
    if (!find_value(settings, "POSIX_ERROR_HANDLING").is_users && !is_in_environment("MM_ERROR_HANDLING"))
        ucp.config_modify(settings->config, "MM_ERROR_HANDLING", "y");
}

/*
 * UCX has two implementations of its protocols, and only the one that a release uses by default is complete. With the
 * old one, later releases have no puts and gets.
 */
static mcax_status_t keep_default_protocols(struct settings *settings)
{
    const bool is_usual = is_value(find_in(settings->defaults, UNUSED_PREFIX, "PROTO_ENABLE"), "y");
    return settings_force(settings, "PROTO_ENABLE", is_usual ? "y" : "n", "transfers could fail or never end");
}

mcax_status_t settings_adapt(struct settings *settings, const struct network *network, bool uses_rma)
{
    /* With UCX's spinlock, a thread that needs the UCX context would spin for as long as another pins memory. */
    settings_suggest(settings, "USE_MT_MUTEX", "y");
    /*
     * UCX's first ep would allocate GPU memory to try out fragments there, which can wait for the application's kernels
     * with the context's lock held. Only its rendezvous uses fragments, and we give that no GPU memory.
     */
    settings_suggest(settings, "RNDV_FRAG_MEM_TYPES", "host");
    if (network->is_list_ours)
        modify(settings, "NET_DEVICES", network->net_devices);
    if (network->has_tcp)
        suggest_for_tcp(settings, network);
    if (network->rdma_ports > 0)
        suggest_for_rdma(settings, network);
    if (network->needs_shared_memory)
        allow_shared_memory(settings);
    /* Even a context without rkeys gets this, since UCX does not start if it must have a cache and has no memory
     * events. */
    mcax_status_t status = settings_force(settings, "RCACHE_ENABLE", "n", outlives);
    if (status == MCAX_OK)
        status = keep_default_protocols(settings);
    return status == MCAX_OK && uses_rma ? keep_revocation(settings, network) : status;
}
