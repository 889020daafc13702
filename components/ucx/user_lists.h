/* The user's UCX_NET_DEVICES and UCX_TLS, judged without loading UCX. */
#ifndef UCX_USER_LISTS_H
#define UCX_USER_LISTS_H

#include "rdma_ports.h"

#include <mcax/component.h>

/* The user's values of UCX_NET_DEVICES and UCX_TLS in ucx.conf, or NULL. The environment's take precedence. */
struct user_lists {
    char *net_devices, *transports;
};

void user_lists_free(struct user_lists *lists);

/* Returns the network's `verbs_resources`, for the RDMA ports that this process can use and the user's lists allow. */
size_t count_verbs_resources(const struct user_lists *lists);
/* Fails with MCAX_UNSUPPORTED if the user's lists leave UCX no transport. An interface that is down still counts. */
mcax_status_t check_user_lists(const struct user_lists *lists);
/* Warns, and returns true, if this machine has an active RDMA port and the lists have a word that looks misspelt. */
bool warn_of_unknown_word(const mcax_instance_t *instance, const struct user_lists *lists);
/* Tells `mcax info` whether UCX would use RDMA, and if not, why. */
void remark_on_rdma(mcax_instance_t *instance, const struct user_lists *lists);

/* ---- The text of one list, which is NULL if the user has not set it ---- */

const char *user_net_devices(const struct user_lists *lists);
const char *user_transports(const struct user_lists *lists);

/* An item also stands for a name that goes on after one of the `separators`, as "mlx5_0" does for "mlx5_0:1". */
bool list_allows(const char *list, const char *name, const char *separators);
bool list_names(const char *list, const char *device);
/* Whether every release of UCX would find the device in it. UCX 1.13 knows neither "^" nor a name without its port. */
bool list_spells_out(const char *list, const char *device);

bool names_shared_memory(const char *transports);
bool names_rc_without_ud(const char *transports);
bool allows_rdma_transport(const char *transports);
size_t transports_on_port(const char *name, const char *transports);

#endif
