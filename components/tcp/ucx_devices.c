/*
 * Warns if UCX_NET_DEVICES asks for other devices than this btl uses. That variable keeps the data of the btl ucx on a
 * chosen network, and a user who has set it would not expect the data on another.
 */
#include "tcp.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_HOST = 64 };

/* Leaves `host` empty if the address is not an IP address. */
static void format_host(const struct sockaddr *address, char host[MAX_HOST])
{
    if (!address || getnameinfo(address, sizeof(struct sockaddr_in6), host, MAX_HOST, NULL, 0, NI_NUMERICHOST) != 0)
        *host = '\0';
}

/* `label` is an interface's name, or an address's label such as "eth0:1". */
static bool list_names(const char *list, const char *label)
{
    size_t name_length = strcspn(label, ":");
    for (const char *item = list; *item; item += *item == ',') {
        size_t length = strcspn(item, ",");
        if (length == name_length && strncmp(item, label, length) == 0)
            return true;
        item += length;
    }
    return false;
}

/* Whether an item such as "mlx5_0:1" names an RDMA device of this machine's, be it usable or not. */
static bool list_names_rdma_device(const char *list)
{
    for (const char *item = list; *item; item += *item == ',') {
        char path[128];
        int name_length = (int)strcspn(item, ":,");
        snprintf(path, sizeof path, "/sys/class/infiniband/%.*s", name_length, item);
        if (name_length > 0 && access(path, F_OK) == 0)
            return true;
        item += strcspn(item, ",");
    }
    return false;
}

void warn_of_ucx_devices(struct module *module, int fd)
{
    const char *list = module->has_warned_of_ucx ? NULL : getenv("UCX_NET_DEVICES");
    struct sockaddr_in6 ours, theirs;
    if (!list || *list == '^' || getsockname(fd, (struct sockaddr *)&ours, &(socklen_t){sizeof ours}) < 0 ||
        getpeername(fd, (struct sockaddr *)&theirs, &(socklen_t){sizeof theirs}) < 0)
        return;
    char own_host[MAX_HOST], host[MAX_HOST];
    format_host((struct sockaddr *)&ours, own_host);
    format_host((struct sockaddr *)&theirs, host);
    struct ifaddrs *entries;
    if (strcmp(own_host, host) == 0) /* a peer on this machine needs no network */
        return;
    mcax_guard_stdio();
    const bool has_entries = getifaddrs(&entries) == 0;
    mcax_unguard_stdio(-1);
    if (!has_entries)
        return;

    const char *named = NULL, *used = NULL;
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
        format_host(entry->ifa_addr, host);
        if (!named && list_names(list, entry->ifa_name))
            named = entry->ifa_name;
        if (!used && strcmp(host, own_host) == 0)
            used = entry->ifa_name;
    }
    const bool is_elsewhere = used && !list_names(list, used);
    if (is_elsewhere && list_names_rdma_device(list)) {
        mcax_log(
            module->instance, MCAX_LOG_WARNING,
            "UCX_NET_DEVICES is %s, but a peer's data goes by TCP on %s; for RDMA, both sides need the btl ucx, an "
            "active port, and access to /dev/infiniband",
            list, used);
        module->has_warned_of_ucx = true;
    } else if (is_elsewhere && named) {
        mcax_log(module->instance, MCAX_LOG_WARNING,
                 "UCX_NET_DEVICES names %s, but this btl does not use UCX, and carries a peer's data on %s; set "
                 "btl_tcp_if_include=%s on both sides to move the data there",
                 named, used, named);
        module->has_warned_of_ucx = true;
    }
    freeifaddrs(entries);
}
