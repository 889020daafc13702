/* Chooses among this machine's IP addresses, by a list of interfaces and subnets such as link_interfaces. */
#ifndef LINK_INTERFACES_H
#define LINK_INTERFACES_H

#include "link/address.h"

#include <mcax/component.h>
#include <sys/socket.h>

struct host_list {
    struct host *hosts; /* the caller frees it */
    size_t count;
};

/*
 * Lists the addresses that `interfaces` allows, those first that a peer is likeliest to reach. Fails if the list names
 * what to use and nothing matches. `settings` names the parameters that the list comes from, for error messages.
 */
mcax_status_t interfaces_choose(const char *interfaces, const char *settings, struct host_list *chosen);

/*
 * Logs the included names that this machine lacks. A file may be shared by machines with different interfaces, so an
 * excluded name is logged only if it looks like a misspelling of an interface that the list leaves in.
 */
void interfaces_warn_of_absent(const mcax_instance_t *instance, mcax_log_level_t level, const char *interfaces,
                               const char *settings);

/* `name` is an AF_INET or AF_INET6 address. */
struct host host_of(const struct sockaddr *name);

#endif
