/* Reads the machine's RDMA ports and IP interfaces, and chooses among them for UCX. */
#include "devices.h"

#include <glob.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The resources that are not on a network device: self, shared memory and GPU copies. */
enum { OTHER_RESOURCES = 8 };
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

static bool list_allows(const char *list, const char *name, const char *separators)
{
    return !list || list_has(list, "all", "") || list_has(list, name, separators) != (*list == '^');
}

static bool list_names(const char *list, const char *device)
{
    return list && *list != '^' && list_has(list, device, ":");
}

static const char *user_net_devices(const struct user_lists *lists)
{
    return getenv("UCX_NET_DEVICES") ? getenv("UCX_NET_DEVICES") : lists->net_devices;
}

static const char *user_transports(const struct user_lists *lists)
{
    return getenv("UCX_TLS") ? getenv("UCX_TLS") : lists->transports;
}

void user_lists_free(struct user_lists *lists)
{
    free(lists->net_devices);
    free(lists->transports);
    *lists = (struct user_lists){0};
}

static bool names_shared_memory(const char *transports)
{
    static const char *const names[] = {"sm", "shm", "mm", "posix", "sysv", "xpmem"};
    bool is_named = false;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        is_named |= transports && *transports != '^' && list_has(transports, names[i], "");
    return is_named;
}

/* UCX connects an rc transport through another, such as ud. The aliases rc, rc_v and rc_x bring ud with them. */
static bool names_rc_without_ud(const char *transports)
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

/* ---- RDMA ports ---- */

/* Reads the first line of the file `folder`/`name`. The line is empty if it cannot be read. */
static void read_line(const char *folder, const char *name, char *line, int size)
{
    char path[256];
    FILE *file = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
    if (!file || !fgets(line, size, file))
        *line = '\0';
    line[strcspn(line, "\n")] = '\0';
    if (file)
        fclose(file);
}

/* Returns true to end the search. */
typedef bool port_visitor(const char *name, bool is_active, void *arg);

/*
 * `verbs` is a folder such as /sys/class/infiniband_verbs/uverbs0. A container sees its host's devices there, but can
 * use only those whose device file it was given. UCX has no transport for iWARP, whose node type is RNIC.
 */
static bool visit_ports_of(const char *verbs, port_visitor *visit, void *arg)
{
    char device[64], text[64], path[160];
    read_line(verbs, "ibdev", device, sizeof device);
    snprintf(path, sizeof path, "/dev/infiniband/%s", basename(verbs));
    if (!*device || access(path, R_OK | W_OK) < 0)
        return false;
    snprintf(path, sizeof path, "/sys/class/infiniband/%s", device);
    read_line(path, "node_type", text, sizeof text);
    if (strstr(text, "RNIC"))
        return false;

    glob_t ports = {0};
    bool is_done = false;
    snprintf(path, sizeof path, "/sys/class/infiniband/%s/ports/*", device);
    glob(path, 0, NULL, &ports);
    for (size_t i = 0; i < ports.gl_pathc && !is_done; i++) {
        char name[MAX_DEVICE_NAME];
        snprintf(name, sizeof name, "%s:%s", device, basename(ports.gl_pathv[i]));
        read_line(ports.gl_pathv[i], "state", text, sizeof text);
        is_done = visit(name, strstr(text, "ACTIVE") != NULL, arg);
    }
    globfree(&ports);
    return is_done;
}

static bool visit_rdma_ports(port_visitor *visit, void *arg)
{
    glob_t found = {0};
    bool is_done = false;
    glob("/sys/class/infiniband_verbs/uverbs*", 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc && !is_done; i++)
        is_done = visit_ports_of(found.gl_pathv[i], visit, arg);
    globfree(&found);
    return is_done;
}

/* UCX_TLS names the RDMA transports together, as "ib", by kind, as "rc", or singly, as "rc_x" or "rc_verbs". */
static bool allows_rdma_transport(const char *transports)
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
static size_t transports_on_port(const char *name, const char *transports)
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

    char remark[MAX_PORT_LIST + 20];
    if (obstacle)
        snprintf(remark, sizeof remark, "only over %s, since %s",
                 list_allows(transports, "tcp", "") ? "TCP" : "shared memory", obstacle);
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

/* ---- Choosing a peer's network ---- */

struct survey {
    struct network *network;
    const char *list;           /* the user's UCX_NET_DEVICES, or NULL */
    const char *transports;     /* the user's UCX_TLS, or NULL */
    char link[IF_NAMESIZE];     /* the control link's interface, or empty */
    size_t resources;           /* how many UCX would have on these devices */
    char down[MAX_DEVICE_NAME]; /* a needed device that is down, or empty */
};

static const struct device *find_device(const struct network *network, const char *name)
{
    for (size_t i = 0; i < network->count; i++)
        if (strcmp(network->devices[i].name, name) == 0)
            return &network->devices[i];
    return NULL;
}

/* Returns the device's entry, or NULL if the device is down or the table is full. */
static struct device *add_device(struct survey *survey, const char *name, bool is_up, size_t resources)
{
    struct network *network = survey->network;
    bool is_needed = network->follows_link || strcmp(name, survey->link) == 0 || list_names(survey->list, name);
    if (!is_up && is_needed)
        snprintf(survey->down, sizeof survey->down, "%s", name);
    struct device *device = (struct device *)find_device(network, name);
    if (!is_up || device)
        return device;
    survey->resources += resources;
    if (network->count == MAX_RESOURCES)
        return NULL;
    device = &network->devices[network->count++];
    snprintf(device->name, sizeof device->name, "%s", name);
    device->is_needed = is_needed;
    return device;
}

/* The limit on resources must not refuse what would fit, and UCX_TLS may leave a port as few as one. */
static bool add_port(const char *name, bool is_active, void *opaque)
{
    struct survey *survey = opaque;
    const size_t resources = transports_on_port(name, survey->transports);
    if (list_allows(survey->list, name, ":") &&
        add_device(survey, name, is_active, survey->transports ? 1 : resources)) {
        survey->network->rdma_ports++;
        survey->network->verbs_resources += resources;
    }
    return false;
}

/* An address may have a label such as "eth0:1" in place of its interface's name. */
static void get_interface_name(const struct ifaddrs *entry, char name[IF_NAMESIZE])
{
    snprintf(name, IF_NAMESIZE, "%.*s", (int)strcspn(entry->ifa_name, ":"), entry->ifa_name);
}

static int family_of(const struct ifaddrs *entry)
{
    return entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
}

/* UCX passes over link-local IPv6 addresses, and so over the interfaces that a host has for each of its containers. */
static bool is_usable_address(const struct ifaddrs *entry)
{
    const struct sockaddr_in6 *ipv6 = (const void *)entry->ifa_addr;
    return family_of(entry) == AF_INET || (family_of(entry) == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&ipv6->sin6_addr));
}

static void add_address(struct survey *survey, const struct ifaddrs *entry)
{
    char name[IF_NAMESIZE];
    get_interface_name(entry, name);
    bool is_allowed =
        survey->network->follows_link ? strcmp(name, survey->link) == 0 : list_allows(survey->list, name, "");
    if (!is_allowed || !is_usable_address(entry))
        return;
    struct device *device = add_device(survey, name, (entry->ifa_flags & IFF_RUNNING) != 0, 1);
    const struct sockaddr_in *ipv4 = (const void *)entry->ifa_addr;
    if (device && family_of(entry) == AF_INET6)
        device->has_ipv6 = true;
    else if (device && device->ipv4.s_addr == 0)
        device->ipv4 = ipv4->sin_addr;
}

/*
 * Finds the interface that has the control link's own address. A routed address can be kept on the loopback interface,
 * but UCX would offer the peer 127.0.0.1 for that one, so it does not count.
 */
static void find_link_interface(const struct ifaddrs *entries, const char *own_host, char name[IF_NAMESIZE])
{
    bool is_loopback = strncmp(own_host, "127.", 4) == 0 || strcmp(own_host, "::1") == 0;
    for (const struct ifaddrs *entry = entries; entry && !*name; entry = entry->ifa_next) {
        char host[INET6_ADDRSTRLEN + IF_NAMESIZE];
        socklen_t size = family_of(entry) == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
        if (entry->ifa_addr && is_loopback == ((entry->ifa_flags & IFF_LOOPBACK) != 0) &&
            getnameinfo(entry->ifa_addr, size, host, sizeof host, NULL, 0, NI_NUMERICHOST) == 0 &&
            strcmp(host, own_host) == 0)
            get_interface_name(entry, name);
    }
}

static mcax_status_t set_net_devices(struct network *network, const char *list)
{
    if (!network->follows_link) {
        network->net_devices = strdup(list ? list : "all");
    } else if ((network->net_devices = calloc(network->count + 1, MAX_DEVICE_NAME)) != NULL) {
        char *end = network->net_devices;
        for (size_t i = 0; i < network->count; i++)
            end = stpcpy(stpcpy(end, i > 0 ? "," : ""), network->devices[i].name);
    }
    return network->net_devices ? MCAX_OK : mcax_fail_errno("cannot choose the network devices for UCX");
}

/* UCX 1.13 aborts the process if it finds too many resources. */
static mcax_status_t check_devices(const struct survey *survey, bool is_local)
{
    if (survey->resources + OTHER_RESOURCES >= MAX_RESOURCES)
        return mcax_fail(
            MCAX_NO_RESOURCE,
            "UCX would find more network devices than it has room for (%d, with each counted once for each "
            "transport); name fewer in UCX_NET_DEVICES",
            MAX_RESOURCES);
    if (survey->network->count == 0 && *survey->down && !is_local)
        return mcax_fail(MCAX_NO_RESOURCE,
                         "UCX has no network device, since %s is down or has no carrier; bring it up, or name another "
                         "in UCX_NET_DEVICES",
                         survey->down);
    return MCAX_OK;
}

/* A local peer may be in another network namespace, and its link does not tell which interface reaches that. */
mcax_status_t network_choose(const mcax_btl_peer_info_t *info, const struct user_lists *lists, struct network **chosen)
{
    const char *net_devices = user_net_devices(lists), *transports = user_transports(lists);
    struct ifaddrs *entries;
    struct network *network = calloc(1, sizeof *network);
    if (!network || getifaddrs(&entries) < 0) {
        free(network);
        return mcax_fail_errno("cannot list the network interfaces for UCX");
    }
    struct survey survey = {.network = network, .list = net_devices, .transports = transports};
    if (!info->is_local)
        find_link_interface(entries, info->own_host, survey.link);
    network->follows_link = !net_devices && *survey.link;
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next)
        add_address(&survey, entry);
    freeifaddrs(entries);
    network->has_tcp = network->count > 0 && list_allows(transports, "tcp", "");
    if (allows_rdma_transport(transports))
        visit_rdma_ports(add_port, &survey);
    network->needs_shared_memory =
        names_shared_memory(transports) && !list_allows(transports, "tcp", "") && network->rdma_ports == 0;
    network->lacks_auxiliary = !network->has_tcp && names_rc_without_ud(transports);
    network->prefers_ipv6 = strchr(info->own_host, ':') && find_device(network, survey.link);

    mcax_status_t status = check_devices(&survey, info->is_local);
    if (status == MCAX_OK)
        status = set_net_devices(network, net_devices);
    if (status == MCAX_OK)
        *chosen = network;
    else
        network_free(network);
    return status;
}

void network_free(struct network *network)
{
    free(network->net_devices);
    free(network);
}

bool network_covers(const struct network *old, const struct network *wanted, bool only_needed)
{
    if (strcmp(old->net_devices, wanted->net_devices) != 0 || old->prefers_ipv6 != wanted->prefers_ipv6)
        return false;
    for (const struct device *device = wanted->devices; device < wanted->devices + wanted->count; device++) {
        const struct device *known = find_device(old, device->name);
        if ((device->is_needed || !only_needed) &&
            (!known || known->ipv4.s_addr != device->ipv4.s_addr || known->has_ipv6 < device->has_ipv6))
            return false;
    }
    return true;
}
