/* Reads the user's lists as UCX does, and explains what they leave it on this machine. */
#include "user_lists.h"

#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PORT_LIST = 200 };

/* ---- UCX's lists: "a,b", "^a,b" for all but those, or "all" ---- */

/* Whether an item is `name`, or is `name` up to one of the characters in `separators`. */
static bool list_has(const char *list, const char *name, const char *separators)
{
    for (const char *item = list + (*list == '^'); *item; item += *item == ',') {
        item += *item == '\\'; /* which tells UCX that a transport's name is not an alias */
        size_t length = strcspn(item, ",");
        if (length > 0 && strncmp(item, name, length) == 0 && strchr(separators, name[length]))
            return true;
        item += length;
    }
    return false;
}

bool list_allows(const char *list, const char *name, const char *separators)
{
    return !list || list_has(list, "all", "") || list_has(list, name, separators) != (*list == '^');
}

bool list_names(const char *list, const char *device)
{
    return list && *list != '^' && list_has(list, device, ":");
}

bool list_spells_out(const char *list, const char *device)
{
    return !list || list_has(list, "all", "") || (*list != '^' && list_has(list, device, ""));
}

const char *user_net_devices(const struct user_lists *lists)
{
    return getenv("UCX_NET_DEVICES") ? getenv("UCX_NET_DEVICES") : lists->net_devices;
}

const char *user_transports(const struct user_lists *lists)
{
    return getenv("UCX_TLS") ? getenv("UCX_TLS") : lists->transports;
}

void user_lists_free(struct user_lists *lists)
{
    free(lists->net_devices);
    free(lists->transports);
    *lists = (struct user_lists){0};
}

bool names_shared_memory(const char *transports)
{
    static const char *const names[] = {"sm", "shm", "mm", "posix", "sysv", "xpmem"};
    bool is_named = false;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        is_named |= transports && *transports != '^' && list_has(transports, names[i], "");
    return is_named;
}

/* UCX connects an rc transport through another, such as ud. The aliases rc, rc_v and rc_x bring ud with them. */
bool names_rc_without_ud(const char *transports)
{
    static const char *const aliases[] = {"all", "ib", "rc", "rc_v", "rc_x"};
    if (!transports || *transports == '^' || strstr(transports, "ud_") || strstr(transports, "dc") ||
        list_has(transports, "ud", ""))
        return false;
    for (size_t i = 0; i < sizeof aliases / sizeof *aliases; i++)
        if (list_has(transports, aliases[i], ""))
            return false;
    return list_has(transports, "rc_verbs", "") || list_has(transports, "rc_mlx5", "");
}

/* ---- What they leave of RDMA ---- */

/* UCX_TLS names the RDMA transports together, as "ib", by kind, as "rc", or singly, as "rc_x" or "rc_verbs". */
bool allows_rdma_transport(const char *transports)
{
    static const char *const names[] = {"rc_verbs", "rc_mlx5", "rc_v",    "rc_x", "dc_mlx5", "dc_x",
                                        "ud_verbs", "ud_v",    "ud_mlx5", "ud_x", "srd"};
    if (transports && list_has(transports, "ib", ""))
        return *transports != '^';
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (list_allows(transports, names[i], "_"))
            return true;
    return false;
}

/* UCX has five transports for an mlx5 port and two for another. UCX_TLS usually names one, which brings ud with it. */
size_t transports_on_port(const char *name, const char *transports)
{
    return !transports && strncmp(name, "mlx5", 4) == 0 ? 5 : 2;
}

struct port_count {
    const struct user_lists *lists;
    size_t resources;
};

static bool count_usable_port(const char *name, bool is_active, void *opaque)
{
    struct port_count *count = opaque;
    if (is_active && list_allows(user_net_devices(count->lists), name, ":"))
        count->resources += transports_on_port(name, user_transports(count->lists));
    return false;
}

size_t count_verbs_resources(const struct user_lists *lists)
{
    struct port_count count = {lists, 0};
    if (allows_rdma_transport(user_transports(lists)))
        visit_rdma_ports(count_usable_port, &count);
    return count.resources;
}

/* ---- Explaining the user's lists ---- */

struct port_names {
    const char *allowed; /* a value of UCX_NET_DEVICES, or NULL */
    char text[MAX_PORT_LIST];
};

static bool append_port(const char *name, bool is_active, void *opaque)
{
    struct port_names *names = opaque;
    const size_t length = strlen(names->text);
    if (!is_active || !list_allows(names->allowed, name, ":"))
        return false;
    const bool is_full = length + strlen(name) + sizeof ", , ..." > sizeof names->text;
    snprintf(names->text + length, sizeof names->text - length, "%s%s", length > 0 ? ", " : "", is_full ? "..." : name);
    return is_full;
}

static struct port_names list_active_ports(const char *allowed)
{
    struct port_names names = {.allowed = allowed};
    visit_rdma_ports(append_port, &names);
    return names;
}

static bool is_named_port(const char *name, bool is_active, void *word)
{
    (void)is_active;
    return list_has(word, name, ":");
}

static bool is_device(char *word)
{
    /* The kernel would take "eth0:1" for eth0. */
    return (!strchr(word, ':') && if_nametoindex(word) != 0) || visit_rdma_ports(is_named_port, word);
}

/* UCX's transports and their aliases. A name may end with ":aux". */
static bool is_transport(char *word)
{
    static const char names[] =
        "self,tcp,sm,shm,mm,posix,sysv,xpmem,cma,knem,ib,rc,rc_v,rc_x,rc_verbs,rc_mlx5,rc_gda,dc,dc_x,"
        "dc_mlx5,ud,ud_v,ud_x,ud_verbs,ud_mlx5,srd,gga,gga_mlx5,cuda,cuda_copy,cuda_ipc,gdr_copy,"
        "rocm,rocm_copy,rocm_ipc,rocm_gdr,ze,ze_copy,ze_ipc,ugni,ugni_smsg,ugni_udt,ugni_rdma";
    return list_has(names, word + (*word == '\\'), ":");
}

/* Leaves in `word` the first item that is not known. A list of exclusions is passed over, since it takes nothing away
 * by mistake. */
static bool find_unknown_item(const char *list, bool (*is_known)(char *word), char word[MAX_DEVICE_NAME])
{
    for (const char *item = list && *list != '^' ? list : ""; *item; item += *item == ',') {
        const size_t length = strcspn(item, ",");
        snprintf(word, MAX_DEVICE_NAME, "%.*s", (int)length, item);
        if (length > 0 && strcmp(word, "all") != 0 && !is_known(word))
            return true;
        item += length;
    }
    return false;
}

/* A clause that names a misspelt word, or an empty one. */
struct complaint {
    char text[MAX_DEVICE_NAME + 100];
};

/* A later UCX may have further transports, so an unknown one counts only in a list that leaves no RDMA. */
static struct complaint find_unknown_word(const struct user_lists *lists)
{
    struct complaint complaint = {""};
    char word[MAX_DEVICE_NAME];
    const char *transports = user_transports(lists);
    if (!allows_rdma_transport(transports) && find_unknown_item(transports, is_transport, word))
        snprintf(complaint.text, sizeof complaint.text,
                 "UCX_TLS names \"%s\", which is no transport (for RDMA, write rc)", word);
    else if (find_unknown_item(user_net_devices(lists), is_device, word))
        snprintf(complaint.text, sizeof complaint.text,
                 "UCX_NET_DEVICES names \"%s\", which is no device that this process can use", word);
    return complaint;
}

bool warn_of_unknown_word(const mcax_instance_t *instance, const struct user_lists *lists)
{
    const struct port_names ports = list_active_ports(NULL);
    const struct complaint complaint = *ports.text ? find_unknown_word(lists) : (struct complaint){""};
    if (*complaint.text)
        mcax_log(instance, MCAX_LOG_WARNING, "%s%s; active RDMA ports: %s", complaint.text,
                 count_verbs_resources(lists) > 0 ? "" : ", so RDMA is not used", ports.text);
    return *complaint.text != '\0';
}

void remark_on_rdma(mcax_instance_t *instance, const struct user_lists *lists)
{
    const char *transports = user_transports(lists), *obstacle = NULL;
    const struct port_names allowed = list_active_ports(user_net_devices(lists));
    if (!*allowed.text && !*list_active_ports(NULL).text)
        obstacle = "there is no active RDMA port that this process can open";
    else if (!allows_rdma_transport(transports))
        obstacle = "UCX_TLS allows no RDMA transport";
    else if (!*allowed.text)
        obstacle = "UCX_NET_DEVICES allows no active RDMA port";

    const bool allows_tcp = list_allows(transports, "tcp", "");
    char remark[MAX_PORT_LIST + 100];
    if (obstacle)
        snprintf(remark, sizeof remark, "only over %s, since %s", allows_tcp ? "TCP" : "shared memory", obstacle);
    else if (!allows_tcp && names_rc_without_ud(transports))
        snprintf(remark, sizeof remark, "by RDMA on %s only if UCX_TLS also has ud, to connect with; write rc",
                 allowed.text);
    else
        snprintf(remark, sizeof remark, "by RDMA on %s", allowed.text);
    mcax_set_remark(instance, remark);
}

/* ---- Whether UCX can run at all ---- */

/* If the interfaces cannot be listed, the first connect reports that. */
static bool allows_an_interface(const char *net_devices)
{
    struct if_nameindex *interfaces = net_devices ? if_nameindex() : NULL;
    bool is_allowed = !interfaces;
    for (const struct if_nameindex *interface = interfaces; !is_allowed && interface->if_name; interface++)
        is_allowed = list_allows(net_devices, interface->if_name, "");
    if (interfaces)
        if_freenameindex(interfaces);
    return is_allowed;
}

mcax_status_t check_user_lists(const struct user_lists *lists)
{
    const char *net_devices = user_net_devices(lists), *transports = user_transports(lists);
    const bool allows_tcp = list_allows(transports, "tcp", "");
    if ((allows_tcp ? allows_an_interface(net_devices) : names_shared_memory(transports)) ||
        count_verbs_resources(lists) > 0)
        return MCAX_OK;
    const struct complaint complaint = find_unknown_word(lists);
    const struct port_names ports = list_active_ports(NULL);
    return mcax_fail(MCAX_UNSUPPORTED,
                     "UCX_TLS (%.100s) and UCX_NET_DEVICES (%.100s) leave UCX no transport: they allow %s, and no "
                     "active RDMA port that this process can open; %s%sactive RDMA ports: %s",
                     transports ? transports : "not set", net_devices ? net_devices : "not set",
                     allows_tcp ? "no interface of this machine" : "no TCP", complaint.text,
                     *complaint.text ? "; " : "", *ports.text ? ports.text : "none");
}
