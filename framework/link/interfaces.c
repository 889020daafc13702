/* Matches this machine's IP addresses against a list of interfaces and subnets, and ranks them. */
#include "link/interfaces.h"

#include "mca/selection.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <limits.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct host host_of(const struct sockaddr *name)
{
    const bool is_ipv4 = name->sa_family == AF_INET;
    struct host host = {.size = is_ipv4 ? sizeof(struct in_addr) : sizeof(struct in6_addr)};
    const size_t offset = is_ipv4 ? offsetof(struct sockaddr_in, sin_addr) : offsetof(struct sockaddr_in6, sin6_addr);
    memcpy(host.bytes, (const char *)name + offset, host.size);
    return host;
}

/* ---- Matching ---- */

struct subnet {
    struct host host;
    unsigned bits;
};

/* Parses a subnet such as "10.1.0.0/16" or "fd00::/8", or a single IP address. Returns false for anything else. */
static bool parse_subnet(struct slice item, struct subnet *subnet)
{
    char text[INET6_ADDRSTRLEN + 8], *rest = "";
    snprintf(text, sizeof text, "%.*s", SLICE_ARGS(item));
    char *slash = strchr(text, '/');
    if (slash)
        *slash++ = '\0';
    subnet->host.size = strchr(text, ':') ? sizeof(struct in6_addr) : sizeof(struct in_addr);
    unsigned long bits = slash ? strtoul(slash, &rest, 10) : 8UL * subnet->host.size;
    subnet->bits = (unsigned)bits;
    return inet_pton(strchr(text, ':') ? AF_INET6 : AF_INET, text, subnet->host.bytes) == 1 && rest != slash &&
           !*rest && bits <= 8UL * subnet->host.size;
}

static bool subnet_contains(const struct subnet *subnet, const struct host *host)
{
    unsigned bytes = subnet->bits / 8, bits = subnet->bits % 8;
    return host->size == subnet->host.size && memcmp(host->bytes, subnet->host.bytes, bytes) == 0 &&
           (bits == 0 || (host->bytes[bytes] ^ subnet->host.bytes[bytes]) >> (8 - bits) == 0);
}

static bool is_listed(struct selection list, const char *interface, const struct host *host)
{
    struct subnet subnet;
    for (struct slice item; selection_take(&list, &item);)
        if (slice_is(item, interface) || (parse_subnet(item, &subnet) && subnet_contains(&subnet, host)))
            return true;
    return false;
}

/*
 * Loopback is used only if the list names it, since the Unix socket serves this machine. IPv6 link-local addresses
 * never are, since a peer would need a scope id.
 */
static bool is_chosen(struct selection list, const struct ifaddrs *interface, int family)
{
    if (!interface->ifa_addr || interface->ifa_addr->sa_family != family || !(interface->ifa_flags & IFF_UP))
        return false;
    const struct host host = host_of(interface->ifa_addr);
    if (family == AF_INET6 && host.bytes[0] == 0xfe && (host.bytes[1] & 0xc0) == 0x80)
        return false;
    bool is_named = is_listed(list, interface->ifa_name, &host);
    return selection_names_some(list) ? is_named : !is_named && !(interface->ifa_flags & IFF_LOOPBACK);
}

static mcax_status_t check_subnets(struct selection list, const char *settings)
{
    for (struct slice item; selection_take(&list, &item);)
        if (memchr(item.start, '/', slice_length(item)) && !parse_subnet(item, &(struct subnet){0}))
            return mcax_fail(MCAX_INVALID, "\"%.*s\" is not a subnet such as 10.1.0.0/16; see %s", SLICE_ARGS(item),
                             settings);
    return MCAX_OK;
}

/* ---- Names that match nothing ---- */

static bool is_present(struct slice name, const struct ifaddrs *all)
{
    while (all && !slice_is(name, all->ifa_name))
        all = all->ifa_next;
    return all != NULL;
}

/* Whether an exclusive list leaves out the interface, by its name or by one of its addresses. */
static bool is_excluded(struct selection list, const char *name, const struct ifaddrs *all)
{
    for (; all; all = all->ifa_next) {
        const int family = all->ifa_addr ? all->ifa_addr->sa_family : AF_UNSPEC;
        const struct host host = family == AF_INET || family == AF_INET6 ? host_of(all->ifa_addr) : (struct host){0};
        if (strcmp(all->ifa_name, name) == 0 && is_listed(list, name, &host))
            return true;
    }
    return false;
}

/* As eth1 and eth0 do, or enp3s0 and enp12s0. */
static bool differ_only_in_numbers(const char *left, const char *right)
{
    static const char digits[] = "0123456789";
    while (*left && *right) {
        const size_t left_digits = strspn(left, digits), right_digits = strspn(right, digits);
        const bool are_numbers = left_digits > 0 && right_digits > 0;
        if (!are_numbers && *left != *right)
            return false;
        left += are_numbers ? left_digits : 1;
        right += are_numbers ? right_digits : 1;
    }
    return *left == *right;
}

/* The interface that an absent name in an exclusive list was probably meant to leave out, or NULL. */
static const char *find_meant_interface(struct slice name, struct selection list, const struct ifaddrs *all)
{
    char written[2 * IF_NAMESIZE];
    snprintf(written, sizeof written, "%.*s", SLICE_ARGS(name));
    const char *nearest = NULL;
    unsigned least = UINT_MAX;
    for (const struct ifaddrs *next = all; next; next = next->ifa_next) {
        const unsigned distance = text_distance(written, next->ifa_name);
        if (distance < least && text_is_slip(distance, next->ifa_name) && !(next->ifa_flags & IFF_LOOPBACK) &&
            !differ_only_in_numbers(written, next->ifa_name) && !is_excluded(list, next->ifa_name, all)) {
            nearest = next->ifa_name;
            least = distance;
        }
    }
    return nearest;
}

void interfaces_warn_of_absent(const mcax_instance_t *instance, mcax_log_level_t level, const char *interfaces,
                               const char *settings)
{
    enum { MAX_WARNINGS = 8 };
    struct selection list;
    struct ifaddrs *all;
    if (!*interfaces || selection_parse(interfaces, &list) != MCAX_OK)
        return;
    mcax_guard_stdio(); /* for the netlink socket */
    const bool has_interfaces = getifaddrs(&all) == 0;
    mcax_unguard_stdio(-1);
    if (!has_interfaces)
        return;

    unsigned count = 0;
    struct selection rest = list;
    for (struct slice name; count < MAX_WARNINGS && selection_take(&rest, &name);) {
        if (is_present(name, all) || parse_subnet(name, &(struct subnet){0}))
            continue;
        const char *meant = list.is_exclusive ? find_meant_interface(name, list, all) : NULL;
        if (meant)
            mcax_log(instance, level,
                     "%s leaves out \"%.*s\", which is no interface of this machine; the nearest is %s", settings,
                     SLICE_ARGS(name), meant);
        else if (!list.is_exclusive)
            mcax_log(instance, level, "this machine has no interface \"%.*s\" (see %s); `ip -brief address` lists them",
                     SLICE_ARGS(name), settings);
        count += meant || !list.is_exclusive;
    }
    freeifaddrs(all);
}

/* ---- Ranking ---- */

/* Finds the interface of the first default route: the one whose mask or prefix length is all zeroes. */
static bool find_default_route(int family, char name[IF_NAMESIZE])
{
    FILE *routes = fopen(family == AF_INET ? "/proc/thread-self/net/route" : "/proc/thread-self/net/ipv6_route", "re");
    if (!routes)
        return false;
    bool is_found = false;
    for (char line[256], mask[9]; !is_found && fgets(line, sizeof line, routes);) {
        const int fields = family == AF_INET ? sscanf(line, "%15s %*s %*s %*s %*s %*s %*s %8s", name, mask)
                                             : sscanf(line, "%*s %2s %*s %*s %*s %*s %*s %*s %*s %15s", mask, name);
        is_found = fields == 2 && mask[strspn(mask, "0")] == '\0' && strcmp(name, "lo") != 0;
    }
    fclose(routes);
    return is_found;
}

/* Adds at most `most` of one family's addresses. `only` is NULL, or the interface that they must belong to. */
static void add_hosts(struct host_list *chosen, struct selection list, const struct ifaddrs *all, int family,
                      const char *only, size_t most)
{
    for (const struct ifaddrs *next = all; next && most > 0; next = next->ifa_next) {
        if (!is_chosen(list, next, family) || (only && strcmp(next->ifa_name, only) != 0))
            continue;
        const struct host host = host_of(next->ifa_addr);
        size_t i = 0;
        while (i < chosen->count && memcmp(&chosen->hosts[i], &host, sizeof host) != 0)
            i++;
        if (i == chosen->count)
            chosen->hosts[chosen->count++] = host;
        most--;
    }
}

/* IPv4 comes before IPv6. If not all fit into an address, each default route's interface gets a place before both. */
static void rank_hosts(struct host_list *chosen, struct selection list, const struct ifaddrs *all)
{
    static const int families[] = {AF_INET, AF_INET6};
    for (size_t i = 0; i < 2; i++)
        add_hosts(chosen, list, all, families[i], NULL, SIZE_MAX);
    if (chosen->count <= MAX_HOSTS)
        return;

    chosen->count = 0;
    char name[IF_NAMESIZE];
    for (size_t i = 0; i < 2; i++)
        if (find_default_route(families[i], name))
            add_hosts(chosen, list, all, families[i], name, 1);
    for (size_t i = 0; i < 2; i++)
        add_hosts(chosen, list, all, families[i], NULL, SIZE_MAX);
}

static mcax_status_t choose(const char *interfaces, const char *settings, struct host_list *chosen)
{
    struct selection list;
    struct ifaddrs *all;
    mcax_status_t status = selection_parse(interfaces, &list);
    if (status == MCAX_OK)
        status = check_subnets(list, settings);
    if (status != MCAX_OK)
        return status;
    if (getifaddrs(&all) < 0)
        return mcax_fail_errno("cannot list the network interfaces (btl=smcuda does not need them)");

    size_t capacity = 1;
    for (const struct ifaddrs *next = all; next; next = next->ifa_next)
        capacity++;
    *chosen = (struct host_list){calloc(capacity, sizeof *chosen->hosts), 0};
    if (chosen->hosts)
        rank_hosts(chosen, list, all);
    else
        status = mcax_fail_errno("cannot list the network interfaces");
    freeifaddrs(all);
    if (status != MCAX_OK || chosen->count > 0 || !selection_names_some(list))
        return status;
    free(chosen->hosts);
    return mcax_fail(MCAX_INVALID, "no interface that is up matches \"%s\" (see %s); `ip -brief address` lists them",
                     interfaces, settings);
}

mcax_status_t interfaces_choose(const char *interfaces, const char *settings, struct host_list *chosen)
{
    mcax_guard_stdio(); /* for the netlink socket and the routing tables */
    const mcax_status_t status = choose(interfaces, settings, chosen);
    mcax_unguard_stdio(-1);
    return status;
}
