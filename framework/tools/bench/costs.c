/* What idle peers, a region's life and a sleeping peer cost, each beside what the machine allows. */
#include "../tool.h"
#include "bench.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum { IDLE_PEERS = 255, SAMPLES = 201, DOZE_US = 1000 };

static void report(const struct bench *bench, const char *name, const char *path, double *seconds)
{
    if (bench->is_leader)
        report_row(bench, &(struct bench_case){.operation = name, .size = 8, .threads = 1}, path,
                   bench_median(seconds, SAMPLES));
}

/* Each is a context in the leader's process, and has sent one message. */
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
        bench_must(mcax_open(bench->settings, &others[i]));
        bench_must(mcax_connect(others[i], mcax_address(bench->mcax), &leader, NULL));
        bench_must(mcax_send(others[i], leader, TAG_DATA, NULL, 0, NULL));
        bench_must(mcax_recv(bench->mcax, MCAX_ANY_PEER, TAG_DATA, NULL, 0, NULL, NULL));
    }
    measure_ping_pong(bench, 8, count);
    for (size_t i = 0; i < count; i++)
        bench_must(mcax_close(others[i], MCAX_FOREVER));
}

/* Register, pass the key, attach, detach, say so, and deregister. */
static void measure_region_life(const struct bench *bench)
{
    double seconds[SAMPLES];
    struct buffer buffer = buffer_create(bench, last_kind(bench), 1 << 20);
    for (size_t i = 0; i < SAMPLES; i++) {
        double began = tool_now();
        mcax_region_t *region = bench->is_leader ? NULL : bench_offer(bench, buffer.bytes, 1 << 20);
        if (bench->is_leader)
            mcax_detach(bench_attach(bench));
        pair_meet(bench);
        if (region)
            bench_must(mcax_deregister(region, MCAX_FOREVER));
        seconds[i] = tool_now() - began;
    }
    report(bench, "region", mcax_peer_transport(bench->mcax, bench->peer), seconds);
    buffer_destroy(buffer);
}

static void measure_waking(const struct bench *bench)
{
    double seconds[SAMPLES] = {0};
    for (size_t i = 0; i < SAMPLES; i++) {
        double sent = bench->is_leader && usleep(DOZE_US) == 0 ? tool_now() : 0;
        if (bench->is_leader) {
            bench_must(mcax_send(bench->mcax, bench->peer, TAG_DATA, &sent, sizeof sent, NULL));
            bench_must(mcax_recv(bench->mcax, bench->peer, TAG_DATA, &seconds[i], sizeof *seconds, NULL, NULL));
        } else {
            bench_must(mcax_recv(bench->mcax, bench->peer, TAG_DATA, &sent, sizeof sent, NULL, NULL));
            bench_must(mcax_send(bench->mcax, bench->peer, TAG_DATA, &(double){tool_now() - sent}, sizeof sent, NULL));
        }
    }
    report(bench, "wake", mcax_peer_transport(bench->mcax, bench->peer), seconds);
}

/* ---- The floors, between the leader and a thread on the follower's core ---- */

struct floor {
    const struct bench *bench;
    int sockets[2];
    sem_t wake, woken; /* glibc's semaphore is a bare futex */
    double woke_at;
};

static void *answer(void *argument)
{
    struct floor *floor = argument;
    pair_pin(floor->bench, floor->bench->core_count - 1);
    for (char byte; read(floor->sockets[1], &byte, 1) == 1 && write(floor->sockets[1], &byte, 1) == 1;)
        continue;
    for (size_t i = 0; i < SAMPLES && sem_wait(&floor->wake) == 0; i++) {
        floor->woke_at = tool_now();
        sem_post(&floor->woken);
    }
    return NULL;
}

static void measure_floors(const struct bench *bench)
{
    double seconds[SAMPLES];
    struct floor floor = {.bench = bench};
    pthread_t thread;
    if (sem_init(&floor.wake, 0, 0) < 0 || sem_init(&floor.woken, 0, 0) < 0 ||
        socketpair(AF_UNIX, SOCK_STREAM, 0, floor.sockets) < 0 || pthread_create(&thread, NULL, answer, &floor) != 0)
        bench_abort("cannot start a thread with a socket");
    for (size_t i = 0; i < SAMPLES; i++) {
        double began = tool_now();
        if (write(floor.sockets[0], "", 1) != 1 || read(floor.sockets[0], &(char){0}, 1) != 1)
            bench_abort("cannot use a socket: %m");
        seconds[i] = tool_now() - began;
    }
    report(bench, "socket", "kernel", seconds);
    close(floor.sockets[0]);

    for (size_t i = 0; i < SAMPLES; i++) {
        usleep(DOZE_US);
        double began = tool_now();
        sem_post(&floor.wake);
        while (sem_trywait(&floor.woken) < 0)
            sched_yield();
        seconds[i] = floor.woke_at - began;
    }
    report(bench, "futex", "kernel", seconds);
    pthread_join(thread, NULL);
    close(floor.sockets[1]);
}

/* A launcher's ranks may have clocks of their own. */
void measure_costs(const struct bench *bench)
{
    measure_idle_peers(bench);
    measure_region_life(bench);
    if (!bench->is_launched)
        measure_waking(bench);
    if (bench->is_leader)
        measure_floors(bench);
    pair_meet(bench);
}
