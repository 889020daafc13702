/*
 * A thread that only looks can take an edge from epoll before the sleeping progress thread has run for it. If the look
 * then leaves work behind, the progress thread must still be woken.
 */
#include "verify/harness.h"

#include <dirent.h>
#include <sched.h>
#include <unistd.h>

enum { BLOCKS = 6, BLOCK = 100000 };
/* The first rounds start the timer that trims idle buffers. That would wake the progress thread too, so it must end. */
enum { WARM_UP_ROUNDS = 3, TRIM_MS = 1200 };

/* Puts every thread on one core, where the others run only while the caller sleeps. */
static void outrun_other_threads(void)
{
    cpu_set_t core;
    CPU_ZERO(&core);
    CPU_SET(sched_getcpu(), &core);
    DIR *tasks = opendir("/proc/self/task");
    EXPECT(tasks);
    for (const struct dirent *task; (task = readdir(tasks)) != NULL;) {
        const pid_t id = (pid_t)strtol(task->d_name, NULL, 10);
        EXPECT(sched_setaffinity(id, sizeof core, &core) == 0);
        EXPECT(id == 0 || id == gettid() || sched_setscheduler(id, SCHED_IDLE, &(struct sched_param){0}) == 0);
    }
    closedir(tasks);
}

/* The owner spins while the puts arrive. */
static void look_and_leave(struct side *side)
{
    publish_new_region(side, (size_t)BLOCKS * BLOCK, READ_WRITE);
    outrun_other_threads();
    for (unsigned round = 0; round < rounds(9); round++) {
        sleep_ms(round == WARM_UP_ROUNDS ? TRIM_MS : MOMENT_MS);
        channel_send(side, 0);
        while (!channel_is_readable(side))
            continue;
        channel_recv(side);
        for (unsigned look = 0; look <= round % 3; look++)
            EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_progress(side->mcax, 0));
        channel_recv(side);
    }
}

static void post_puts(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, BLOCK, INITIATOR_SEED);
    for (unsigned round = 0; round < rounds(9); round++) {
        channel_recv(side);
        for (size_t i = 0; i < BLOCKS; i++)
            OK(mcax_put(remote, i * BLOCK, buffer->data, BLOCK, side->done));
        channel_send(side, 0);
        OK(await(side->done));
        channel_send(side, 0);
    }
}

const struct test_case look_cases[] = {
    {"look_strands_no_input", "Puts finish although the owner's looks have taken the wake-up and read only some.",
     post_puts, look_and_leave, FIRST_ONLY},
    {0},
};
