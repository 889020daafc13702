/* Implements connections.h by asking each of the process's descriptors. */
#include "connections.h"

#include "cluster.h"

#include <dirent.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

/* Returns false for any other descriptor, and for one that the library has closed meanwhile. */
static bool describe(int fd, struct connection *connection)
{
    struct sockaddr_in6 own = {0}, other = {0}; /* the port has the same place in an IPv4 address */
    struct tcp_info info;
    uint32_t memory[SK_MEMINFO_VARS];
    if (getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) < 0 ||
        getpeername(fd, (struct sockaddr *)&other, &(socklen_t){sizeof other}) < 0 ||
        getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) < 0 ||
        getsockopt(fd, SOL_SOCKET, SO_MEMINFO, memory, &(socklen_t){sizeof memory}) < 0)
        return false;
    *connection = (struct connection){
        ntohs(own.sin6_port), ntohs(other.sin6_port), info.tcpi_bytes_received + info.tcpi_bytes_acked,
        (uint64_t)memory[SK_MEMINFO_RMEM_ALLOC] + memory[SK_MEMINFO_WMEM_QUEUED] + memory[SK_MEMINFO_FWD_ALLOC],
        info.tcpi_bytes_received};
    return true;
}

size_t list_connections(struct connection *list, size_t capacity)
{
    DIR *folder = opendir("/proc/self/fd");
    EXPECT(folder);
    size_t count = 0;
    struct connection spare;
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (entry->d_name[0] != '.')
            count += describe((int)strtol(entry->d_name, NULL, 10), count < capacity ? &list[count] : &spare);
    closedir(folder);
    return count;
}

void reset_connection(const struct connection *connection, pid_t far_peer)
{
    /* ss lists the sockets that it has aborted, and succeeds even if there are none. */
    if (far_peer)
        run_shell("nsenter --target %d --net ss -HtnK sport = %u dport = %u | grep -q .", far_peer,
                  connection->other_port, connection->own_port);
    else
        run_shell("ss -HtnK sport = %u dport = %u | grep -q .", connection->own_port, connection->other_port);
}
