/*
 * The network devices that UCX would use, found from the kernel's own lists and without loading UCX. Devices have UCX's
 * names: "eth0" for an IP interface, and "mlx5_0:1" for a port of an RDMA device.
 */
#ifndef UCX_DEVICES_H
#define UCX_DEVICES_H

#include "user_lists.h"

#include <mcax/btl.h>
#include <netinet/in.h>

/* UCX has room for this many resources. A resource is one transport on one device. */
enum { MAX_RESOURCES = 128 };

struct device {
    char name[MAX_DEVICE_NAME];
    struct in_addr ipv4; /* the interface's first IPv4 address, or 0 */
    bool has_ipv6;
    bool is_needed; /* it carries the control link, or the list of devices names it */
};

/* The settings with which UCX should reach one peer, and the devices that it would have if it started now. */
struct network {
    char *net_devices;        /* the value of UCX_NET_DEVICES */
    bool is_list_ours;        /* that value is not the user's text, but the names of `devices` */
    bool follows_link;        /* the user has set none, so those are the control link's interface and every RDMA port */
    bool prefers_ipv6;        /* UCX uses the control link's interface, and the link is IPv6 */
    bool has_tcp;             /* UCX may use its TCP transport, and has an interface for it */
    bool needs_shared_memory; /* UCX_TLS leaves UCX nothing else */
    bool lacks_auxiliary;     /* UCX_TLS has an rc transport, but none through which UCX could connect it */
    size_t rdma_ports;        /* the active ones that UCX may use */
    size_t verbs_resources;   /* about how many transports UCX opens on those ports in all, for each worker */
    size_t count;
    struct device devices[MAX_RESOURCES];
};

/* Chooses the network for a peer. Fails with MCAX_NO_RESOURCE if its devices are all down, or too many for UCX. */
mcax_status_t network_choose(const mcax_btl_peer_info_t *info, const struct user_lists *lists, struct network **chosen);
void network_free(struct network *network);
/*
 * Whether a UCX context that was started for the network `old` can serve `wanted`. UCX reads the devices only when it
 * starts, so it lacks any that has come up or changed its address since. With `only_needed`, other devices are ignored.
 */
bool network_covers(const struct network *old, const struct network *wanted, bool only_needed);

#endif
