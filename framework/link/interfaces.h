/* Chooses among this machine's IP addresses, by a list of interfaces and subnets such as link_interfaces. */
#ifndef LINK_INTERFACES_H
#define LINK_INTERFACES_H

#include "link/address.h"
#include "mca/text.h"

#include <sys/socket.h>

struct host_list {
    struct host *hosts; /* the caller frees it */
    size_t count;
    struct slice
        absent_interface; /* the first included name that this machine lacks, or empty. It is in the list's text */
};

/*
 * Lists the addresses that `interfaces` allows, those first that a peer is likeliest to reach. Fails if the list names
 * what to use and nothing matches. `settings` names the parameters that the list comes from, for error messages.
 */
mcax_status_t interfaces_choose(const char *interfaces, const char *settings, struct host_list *chosen);

/* `name` is an AF_INET or AF_INET6 address. */
struct host host_of(const struct sockaddr *name);

#endif
