/* Questions about CUDA IPC between processes in separate namespaces, as in containers. They need CAP_SYS_ADMIN. */
#include "probe.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/wait.h>

static void continue_in_child(void)
{
    pid_t child = fork();
    MUST_BE_TRUE(child >= 0);
    if (child) {
        waitpid(child, NULL, 0);
        _exit(EXIT_SUCCESS);
    }
}

/*
 * args->value has the CLONE_NEW* flags of the namespaces to create. With CLONE_NEWPID, args->size is the pid that the
 * peer must have in the new namespace, which it reaches by forking that many times.
 */
static void rpc_start_in_namespaces(struct rpc_args *args)
{
    MUST_BE_TRUE(unshare(CLONE_NEWNS | args->value) == 0);
    MUST_BE_TRUE(mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    if (args->value & CLONE_NEWIPC)
        MUST_BE_TRUE(mount("tmpfs", "/dev/shm", "tmpfs", 0, NULL) == 0);
    if (args->value & CLONE_NEWPID) {
        for (size_t pid = 1; pid <= args->size; pid++)
            continue_in_child();
        MUST_BE_TRUE(mount("proc", "/proc", "proc", 0, NULL) == 0);
    }
    gpu_start();
}

static void rpc_export_memory_and_event(struct rpc_args *args)
{
    rpc_export(args);
    MUST(cu.IpcGetEventHandle(&args->event, new_event(CU_EVENT_INTERPROCESS)));
}

static void rpc_open_memory_and_event(struct rpc_args *args)
{
    if (answer_result("open_memory", try_open(&args->pointer, args->handle)) == CUDA_SUCCESS)
        answer("reads", "%s", byte_name_at(args->pointer));
    answer_result("open_event", cu.IpcOpenEventHandle(&(CUevent){0}, args->event));
}

static void share_across(int namespaces, size_t exporter_pid, size_t importer_pid)
{
    struct peer exporter = peer_fork(), importer = peer_fork();
    peer_call_async(exporter, rpc_start_in_namespaces, (struct rpc_args){.value = namespaces, .size = exporter_pid});
    peer_call_async(importer, rpc_start_in_namespaces, (struct rpc_args){.value = namespaces, .size = importer_pid});
    peer_wait(exporter);
    peer_wait(importer);
    struct rpc_args exported =
        peer_call(exporter, rpc_export_memory_and_event, (struct rpc_args){.size = BLOCK, .value = OLD});
    peer_call(importer, rpc_open_memory_and_event, exported);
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
