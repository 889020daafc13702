/* The simulated network of cluster.h. */
#include "cluster.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mount.h>
#include <unistd.h>

void run_shell(const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (system(text) != 0) /* NOLINT(cert-env33-c): the text is the cases' own */
        fail_at(PLACE_AT(__LINE__), "this command failed: %s", text);
}

static void write_file(const char *path, const char *format, unsigned id)
{
    FILE *file = fopen(path, "we");
    EXPECT(file && fprintf(file, format, id) > 0 && fclose(file) == 0);
}

/*
 * Enters new network and mount namespaces. Nothing there can reach the machine's real network, so this unsets the
 * variables that otherwise keep tests on loopback.
 */
static void enter_new_namespaces(void)
{
    unsigned user = geteuid(), group = getegid();
    if (unshare(CLONE_NEWNET | CLONE_NEWNS | (user == 0 ? 0 : CLONE_NEWUSER)) < 0)
        skip_case("network namespaces are not allowed here");
    if (user != 0) {
        write_file("/proc/self/setgroups", "deny%.0u", 0);
        write_file("/proc/self/uid_map", "0 %u 1", user);
        write_file("/proc/self/gid_map", "0 %u 1", group);
    }
    /* UCX finds its devices in /sys, which must be mounted again to show this namespace's. */
    EXPECT(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 && mount("sysfs", "/sys", "sysfs", 0, NULL) == 0);
    unsetenv("UCX_NET_DEVICES");
    unsetenv("MCAX_LINK_INTERFACES");
    setenv("PATH", "/usr/sbin:/usr/bin:/sbin:/bin", 1);
    run_shell("ip link set lo up");
}

static void bring_up(const char *name, unsigned link, unsigned host)
{
    run_shell("printf 'address add 10.77.%u.%u/24 dev %s%u\naddress add fd77:%u::%u/64 dev %s%u nodad\nlink set %s%u "
              "up\n' | ip -batch -",
              link, host, name, link, link, host, name, link, name, link);
    run_shell("until ip link show %s%u | grep -q 'state UP'; do sleep 0.01; done", name, link);
}

void create_network(unsigned links)
{
    enter_new_namespaces();
    /* The bridges stand for switches, so they must neither answer for the lead's addresses nor run its firewall. */
    run_shell("cd /proc/sys/net && echo 1 >ipv4/conf/all/arp_ignore && for f in bridge/bridge-nf-call-*; do "
              "[ ! -e $f ] || echo 0 >$f; done");
    for (unsigned link = 0; link < links; link++) {
        run_shell("ip link add hub%u up type bridge && ip link add port%u master hub%u up type veth peer name near%u",
                  link, link, link, link);
        bring_up("near", link, 1);
    }
}

struct side start_far_peer(const struct side *lead, unsigned number, unsigned first_link, unsigned links)
{
    struct side side = start_peer(lead, number);
    channel_barrier(&side);
    for (unsigned link = first_link; link < first_link + links; link++)
        run_shell("ip link add v%u-%d master hub%u up type veth peer name far%u netns %d", link, side.pid, link, link,
                  side.pid);
    channel_send(&side, first_link);
    channel_send(&side, links);
    channel_barrier(&side);
    return side;
}

void enter_far_namespace(struct side *side)
{
    enter_new_namespaces();
    channel_barrier(side);
    uint64_t first_link = channel_recv(side), links = channel_recv(side);
    for (unsigned link = first_link; link < first_link + links; link++) {
        bring_up("far", link, 2 + side->number % 250);
    }
    channel_barrier(side);
}

void open_with_defaults(struct side *side, const char *setting)
{
    const char *settings[2 * MAX_SETTINGS + 2] = {0};
    size_t count = 0;
    for (size_t i = 0; i < MAX_SETTINGS && this_configuration->settings[i]; i++)
        settings[count++] = this_configuration->settings[i];
    for (size_t i = 0; i < MAX_SETTINGS && this_case->settings[i]; i++)
        settings[count++] = this_case->settings[i];
    settings[count] = setting;
    OK(mcax_open(settings, &side->mcax));
    side->done = new_completion(side);
}

void connect_expecting(struct side *side, const char *transport)
{
    const struct configuration *own = this_configuration;
    struct configuration expected = *own;
    expected.transport = transport;
    this_configuration = &expected;
    connect_sides(side);
    this_configuration = own;
}
