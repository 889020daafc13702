/* Probes for descriptors, address space, locked memory and a thread. */
#include "resources.h"

#include <errno.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

enum { WAITS_FOR_EXIT = 1000, WAIT_MICROSECONDS = 50 };
/*
 * At a new thread's first malloc, glibc reserves this much address space for a moment, and keeps half of it as that
 * thread's arena. UCX's thread does that just while UCX is allocating the first worker.
 */
enum { MIB_FOR_ARENA = 128 };
/*
 * With the queue lengths of settings.c, a worker pins this much for each transport on each RDMA port, and more for the
 * transport that carries its traffic.
 */
enum { MIB_PINNED_PER_RESOURCE = 10, MIB_PINNED_FOR_TRAFFIC = 12 };

mcax_status_t check_descriptors(size_t wanted)
{
    int *fds = calloc(wanted, sizeof *fds);
    if (!fds)
        return mcax_fail_errno("cannot check that UCX has enough file descriptors");
    size_t count = 0;
    mcax_guard_stdio();
    while (count < wanted && (fds[count] = eventfd(0, EFD_CLOEXEC)) >= 0)
        count++;
    bool is_enough = count == wanted;
    while (count > 0)
        close(fds[--count]);
    mcax_unguard_stdio(-1);
    free(fds);
    return is_enough ? MCAX_OK
                     : mcax_fail(MCAX_NO_RESOURCE, "UCX needs %zu free file descriptors; raise `ulimit -n`", wanted);
}

/* A private, writable mapping counts against the limits on both address space and data. It is never touched. */
mcax_status_t check_address_space(size_t mebibytes)
{
    void *area =
        mmap(NULL, mebibytes << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (area == MAP_FAILED && errno == EAGAIN)
        return mcax_fail(
            MCAX_NO_RESOURCE,
            "UCX needs %zu MiB of address space, which after mlockall counts against `ulimit -l`; raise it", mebibytes);
    if (area == MAP_FAILED)
        return mcax_fail(
            MCAX_NO_RESOURCE,
            "UCX needs %zu MiB of free address space; free some memory, or raise `ulimit -v` and `ulimit -d`",
            mebibytes);
    munmap(area, mebibytes << 20);
    return MCAX_OK;
}

mcax_status_t check_local_ports(void)
{
    const struct sockaddr_in any = {.sin_family = AF_INET};
    const int probe = MCAX_NEW_FD(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (probe < 0)
        return MCAX_OK;
    const bool is_exhausted = bind(probe, (const struct sockaddr *)&any, sizeof any) < 0 && errno == EADDRINUSE;
    close(probe);
    return is_exhausted ? mcax_fail(MCAX_NO_RESOURCE,
                                    "UCX's TCP transport needs a local port, and this machine has none left; widen "
                                    "net.ipv4.ip_local_port_range")
                        : MCAX_OK;
}

/* What RDMA adapters have pinned for this process, in bytes. The kernel holds that sum against `ulimit -l`. */
static size_t pinned_bytes(void)
{
    static const char field[] = "VmPin:";
    FILE *status = fopen("/proc/self/status", "re");
    char line[256];
    size_t kibibytes = 0;
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0)
            kibibytes = strtoul(line + strlen(field), NULL, 10);
    if (status)
        fclose(status);
    return kibibytes << 10;
}

/*
 * CAP_IPC_LOCK lifts the limit, but not inside a user namespace, so the capability sets do not tell. The kernel applies
 * the same rule to a locked mapping, and one without access takes no memory.
 */
static bool may_exceed(size_t limit)
{
    const size_t size = limit + (size_t)getpagesize();
    void *area = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_LOCKED, -1, 0);
    if (area == MAP_FAILED)
        return errno != EAGAIN && errno != EPERM;
    munmap(area, size);
    return true;
}

mcax_status_t check_locked_memory(size_t verbs_resources)
{
    struct rlimit limit;
    if (verbs_resources == 0 || getrlimit(RLIMIT_MEMLOCK, &limit) < 0 || limit.rlim_cur == RLIM_INFINITY)
        return MCAX_OK;
    const size_t mebibytes = MIB_PINNED_FOR_TRAFFIC + MIB_PINNED_PER_RESOURCE * verbs_resources;
    const size_t pinned = pinned_bytes();
    if (pinned + (mebibytes << 20) <= limit.rlim_cur || may_exceed(limit.rlim_cur))
        return MCAX_OK;
    return mcax_fail(
        MCAX_NO_RESOURCE,
        "a UCX worker needs %zu KiB of locked memory for RDMA, but `ulimit -l` is %zu KiB, of which %zu KiB are "
        "in use; set it to unlimited, or in a container add CAP_IPC_LOCK",
        mebibytes << 10, (size_t)limit.rlim_cur >> 10, pinned >> 10);
}

static void *report_thread_id(void *id)
{
    *(pid_t *)id = gettid();
    return NULL;
}

/* The probe has the default stack size, as UCX's thread has. Its stack stays mapped until it is joined. */
mcax_status_t check_thread(size_t mebibytes)
{
    pthread_t probe;
    pid_t id = 0;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&probe, NULL, report_thread_id, &id);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error != 0)
        return mcax_fail(
            MCAX_NO_RESOURCE,
            "UCX needs a thread, and none can be created (%s); raise `ulimit -u`, the cgroup's pids.max, or "
            "for its stack `ulimit -v`, and after mlockall `ulimit -l`",
            strerror(error));
    mcax_status_t status = check_address_space(MIB_FOR_ARENA + mebibytes);
    pthread_join(probe, NULL);

    /* A thread counts against the limits for a moment after pthread_join has returned, until the kernel reaps it. */
    for (int i = 0; i < WAITS_FOR_EXIT && tgkill(getpid(), id, 0) == 0; i++)
        usleep(WAIT_MICROSECONDS);
    return status;
}
