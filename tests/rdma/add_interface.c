/*
 * add_interface NAME: makes a network interface in the guest that leads nowhere and claims 200 Gb/s. A soft-RoCE device
 * reports its interface's speed, and UCX picks its protocols by that. On a slow one it copies everything, which would
 * hide faults of registration.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/ethtool.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <linux/sockios.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MEGABITS_PER_SECOND = 200000 };

int main(int argc, char **argv)
{
    if (argc != 2)
        errx(2, "usage: add_interface NAME");
    struct ifreq request = {.ifr_flags = IFF_TAP};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", argv[1]);
    if (ioctl(open("/dev/net/tun", O_RDWR | O_CLOEXEC), TUNSETIFF, &request) < 0)
        err(1, "cannot make %s", argv[1]);

    struct ethtool_cmd settings = {.cmd = ETHTOOL_SSET, .duplex = DUPLEX_FULL};
    ethtool_cmd_speed_set(&settings, MEGABITS_PER_SECOND);
    request.ifr_data = &settings;
    if (ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCETHTOOL, &request) < 0)
        err(1, "cannot set the speed of %s", argv[1]);

    /* The interface lasts as long as its descriptor is open. */
    if (daemon(0, 0) < 0)
        err(1, "cannot stay in the background");
    return pause();
}
