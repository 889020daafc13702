/* Chooses the RDMA ports and IP interfaces through which UCX reaches a peer. */
#include "devices.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The resources that are not on a network device: self, shared memory and GPU copies. */
enum { OTHER_RESOURCES = 8 };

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
    network->is_list_ours = network->follows_link;
    for (size_t i = 0; i < network->count; i++)
        network->is_list_ours |= !list_spells_out(list, network->devices[i].name);
    if (!network->is_list_ours) {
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
