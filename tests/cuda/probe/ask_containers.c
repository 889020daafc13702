/* IPC between processes that are kept apart as containers are. Making namespaces needs CAP_SYS_ADMIN. */
#include "probe.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/wait.h>

static void carry_on_in_child(void)
{
    pid_t child = fork();
    MUST_HOLD(child >= 0);
    if (child) {
        waitpid(child, NULL, 0);
        _exit(EXIT_SUCCESS);
    }
}

/* The value holds the namespaces to leave; the size is the pid to have in a new pid namespace. */
static void errand_start_apart(struct note *note)
{
    MUST_HOLD(unshare(CLONE_NEWNS | note->value) == 0);
    MUST_HOLD(mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    if (note->value & CLONE_NEWIPC)
        MUST_HOLD(mount("tmpfs", "/dev/shm", "tmpfs", 0, NULL) == 0);
    if (note->value & CLONE_NEWPID) {
        for (size_t pid = 1; pid <= note->size; pid++)
            carry_on_in_child();
        MUST_HOLD(mount("proc", "/proc", "proc", 0, NULL) == 0);
    }
    gpu_start();
}

static void errand_export_both(struct note *note)
{
    errand_export(note);
    MUST(cu.IpcGetEventHandle(&note->event, new_event(CU_EVENT_INTERPROCESS)));
}

static void errand_open_both(struct note *note)
{
    if (answer_result("open_memory", try_open(&note->pointer, note->handle)) == CUDA_SUCCESS)
        answer("reads", "%s", text_at(note->pointer));
    answer_result("open_event", cu.IpcOpenEventHandle(&(CUevent){0}, note->event));
}

static void share_across(int namespaces, size_t exporter_pid, size_t importer_pid)
{
    struct peer exporter = peer_fork(), importer = peer_fork();
    peer_begin(exporter, errand_start_apart, (struct note){.value = namespaces, .size = exporter_pid});
    peer_begin(importer, errand_start_apart, (struct note){.value = namespaces, .size = importer_pid});
    peer_end(exporter);
    peer_end(importer);
    struct note exported = peer_run(exporter, errand_export_both, (struct note){.size = BLOCK, .value = OLD});
    peer_run(importer, errand_open_both, exported);
}

static void ask_equal_pids(void)
{
    share_across(CLONE_NEWPID, 2, 2);
}

static void ask_distinct_pids(void)
{
    share_across(CLONE_NEWPID, 2, 3);
}

static void ask_own_shm(void)
{
    share_across(CLONE_NEWIPC | CLONE_NEWNET, 0, 0);
}

const struct question container_questions[] = {
    {"container.equal_pids", .ask = ask_equal_pids},
    {"container.distinct_pids", .ask = ask_distinct_pids},
    {"container.own_shm_ipc_and_network", .ask = ask_own_shm},
    {0},
};
