/*
 * The group "costs": latency with many idle peers, a region's cycle from registration to deregistration, and the time
 * to wake a sleeping peer. For comparison it also times a round trip on a Unix socket and a futex wake-up.
 */
#include "../tool.h"
#include "bench.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum { IDLE_PEERS = 255, SAMPLES = 201, SLEEP_US = 1000 };

static void report_median(const struct bench *bench, const char *name, const char *path, double *seconds)
{
    if (bench->is_leader)
        report_row(bench, &(struct bench_case){.operation = name, .size = 8, .threads = 1}, path,
                   bench_median(seconds, SAMPLES));
}

/*
 * Measures latency without and with idle peers. Each idle peer is a context in the leader's process that has sent one
 * message.
 */
static void measure_idle_peers(const struct bench *bench)
{
    mcax_t *others[IDLE_PEERS] = {0};
    size_t count = bench->is_quick ? IDLE_PEERS / 8 : IDLE_PEERS;
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    measure_ping_pong(bench, 8, 0);
    for (size_t i = 0; bench->is_leader && i < count; i++) {
        mcax_peer_t leader;
        bench_check(mcax_open(bench->settings, &others[i]));
        bench_check(mcax_connect(others[i], mcax_address(bench->mcax), &leader, NULL));
        bench_check(mcax_send(others[i], leader, TAG_DATA, NULL, 0, NULL));
        bench_check(mcax_recv(bench->mcax, MCAX_ANY_PEER, TAG_DATA, NULL, 0, NULL, NULL));
    }
    measure_ping_pong(bench, 8, count);
    for (size_t i = 0; i < count; i++)
        bench_check(mcax_close(others[i], MCAX_FOREVER));
}

/*
 * One cycle: the follower registers and sends the key, the leader attaches and detaches, both pass a barrier, and the
 * follower deregisters.
 */
static void measure_region_cycle(const struct bench *bench)
{
    double seconds[SAMPLES];
    struct buffer buffer = buffer_create(bench, last_kind(bench), 1 << 20);
    for (size_t i = 0; i < SAMPLES; i++) {
        double began = tool_now();
        mcax_region_t *region = bench->is_leader ? NULL : bench_register_and_send_key(bench, buffer.bytes, 1 << 20);
        if (bench->is_leader)
            mcax_detach(bench_recv_key_and_attach(bench));
        pair_barrier(bench);
        if (region)
            bench_check(mcax_deregister(region, MCAX_FOREVER));
        seconds[i] = tool_now() - began;
    }
    report_median(bench, "region", mcax_peer_transport(bench->mcax, bench->peer), seconds);
    buffer_destroy(buffer);
}

/*
 * The leader pauses until the follower is asleep in its receive, and then sends the current time. The follower replies
 * with the delay that it saw.
 */
static void measure_wake_up(const struct bench *bench)
{
    double seconds[SAMPLES] = {0};
    for (size_t i = 0; i < SAMPLES; i++) {
        double sent = bench->is_leader && usleep(SLEEP_US) == 0 ? tool_now() : 0;
        if (bench->is_leader) {
            bench_check(mcax_send(bench->mcax, bench->peer, TAG_DATA, &sent, sizeof sent, NULL));
            bench_check(mcax_recv(bench->mcax, bench->peer, TAG_DATA, &seconds[i], sizeof *seconds, NULL, NULL));
        } else {
            bench_check(mcax_recv(bench->mcax, bench->peer, TAG_DATA, &sent, sizeof sent, NULL, NULL));
            bench_check(mcax_send(bench->mcax, bench->peer, TAG_DATA, &(double){tool_now() - sent}, sizeof sent, NULL));
        }
    }
    report_median(bench, "wake", mcax_peer_transport(bench->mcax, bench->peer), seconds);
}

/* ---- The kernel baselines, between the leader and a thread on the follower's core ---- */

struct baseline {
    const struct bench *bench;
    int sockets[2];
    sem_t wake, woken; /* glibc's semaphore is a bare futex */
    double woke_at;
};

static void *baseline_responder(void *argument)
{
    struct baseline *baseline = argument;
    pair_pin(baseline->bench, baseline->bench->core_count - 1);
    for (char byte; read(baseline->sockets[1], &byte, 1) == 1 && write(baseline->sockets[1], &byte, 1) == 1;)
        continue;
    for (size_t i = 0; i < SAMPLES && sem_wait(&baseline->wake) == 0; i++) {
        baseline->woke_at = tool_now();
        sem_post(&baseline->woken);
    }
    return NULL;
}

static void measure_kernel_baselines(const struct bench *bench)
{
    double seconds[SAMPLES];
    struct baseline baseline = {.bench = bench};
    pthread_t thread;
    if (sem_init(&baseline.wake, 0, 0) < 0 || sem_init(&baseline.woken, 0, 0) < 0 ||
        socketpair(AF_UNIX, SOCK_STREAM, 0, baseline.sockets) < 0 ||
        pthread_create(&thread, NULL, baseline_responder, &baseline) != 0)
        bench_abort("cannot start a thread with a socket");
    for (size_t i = 0; i < SAMPLES; i++) {
        double began = tool_now();
        if (write(baseline.sockets[0], "", 1) != 1 || read(baseline.sockets[0], &(char){0}, 1) != 1)
            bench_abort("cannot use a socket: %m");
        seconds[i] = tool_now() - began;
    }
    report_median(bench, "socket", "kernel", seconds);
    close(baseline.sockets[0]);

    for (size_t i = 0; i < SAMPLES; i++) {
        usleep(SLEEP_US);
        double began = tool_now();
        sem_post(&baseline.wake);
        while (sem_trywait(&baseline.woken) < 0)
            sched_yield();
        seconds[i] = baseline.woke_at - began;
    }
    report_median(bench, "futex", "kernel", seconds);
    pthread_join(thread, NULL);
    close(baseline.sockets[1]);
}

/*
 * The wake-up is not measured under a launcher: it compares the clocks of both processes, which may be on different
 * machines.
 */
void measure_costs(const struct bench *bench)
{
    measure_idle_peers(bench);
    measure_region_cycle(bench);
    if (!bench->is_launched)
        measure_wake_up(bench);
    if (bench->is_leader)
        measure_kernel_baselines(bench);
    pair_barrier(bench);
}
