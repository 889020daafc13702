/* Implements shaping.h with tc, nft and ip. */
#include "shaping.h"

#include <stdio.h>

enum { FLOW_CLASSES = 32 };

static const char *interface_of(const struct side *side)
{
    return is_lead(side) ? "near" : "far";
}

void cap_link(const struct side *side, unsigned link, unsigned rate)
{
    run_shell("tc qdisc add dev %s%u root tbf rate %umbit burst 128k latency 20ms", interface_of(side), link, rate);
}

/*
 * Connection tracking numbers the connections, so no two share a class, as they might with a hash of their ports. HTB
 * takes a packet's priority as the id of its class.
 */
void cap_each_flow(const struct side *side, unsigned link, unsigned rate)
{
    run_shell(
        "{ echo qdisc add dev %1$s%2$u root handle 1: htb; printf 'class add dev %1$s%2$u parent 1: classid 1:%%d "
        "htb rate %3$umbit burst 128k cburst 128k quantum 65536\n' $(seq %4$d); } | tc -batch -",
        interface_of(side), link, rate, FLOW_CLASSES);
    run_shell("nft \"add table inet flows; add chain inet flows out { type filter hook output priority 0; }; "
              "add rule inet flows out meta l4proto tcp ct mark 0 ct mark set numgen inc mod %1$d offset 1; "
              "add rule inet flows out meta l4proto tcp meta priority set ct mark map { $(seq %1$d | sed 's/.*/& : "
              "1:&,/') }\"",
              FLOW_CLASSES);
}

uint64_t bytes_on_link(const struct side *side, unsigned link)
{
    uint64_t bytes = 0;
    for (const char *direction = "rt"; *direction; direction++) {
        char path[80], text[32];
        snprintf(path, sizeof path, "/sys/class/net/%s%u/statistics/%cx_bytes", interface_of(side), link, *direction);
        FILE *file = fopen(path, "re");
        EXPECT(file && fgets(text, sizeof text, file) && fclose(file) == 0);
        bytes += strtoull(text, NULL, 10);
    }
    return bytes;
}

void connect_with_multipath(struct side *side, unsigned links, unsigned rate)
{
    if (is_lead(side)) {
        create_network(links);
        *side = start_far_peer(side, 0, 0, links);
    } else {
        enter_far_namespace(side);
    }
    run_shell("echo 1 >/proc/sys/net/mptcp/enabled"); /* for this namespace alone; some kernels start with it off */
    run_shell("ip mptcp limits set subflows %u add_addr_accepted %u", links, links);
    for (unsigned link = 0; link < links; link++) {
        cap_link(side, link, rate);
        if (link > 0 && !is_lead(side))
            run_shell("ip mptcp endpoint add 10.77.%u.2 dev far%u signal", link, link);
    }
    const char *advertised = is_lead(side) ? NULL : "link_advertise=10.77.0.2";
    OK(mcax_open((const char *[]){"link_multipath=true", advertised, NULL}, &side->mcax));
    side->done = new_completion(side);
    connect_sides(side);
}
