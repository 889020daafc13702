/* A fall to a much slower path warns once, with the cure, unless a setting has asked for it. */
#include "lines.h"

#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* For a BARE case's peer: takes one setting from the channel, and publishes a LARGE region. It never dials. */
static void serve(struct side *side)
{
    char setting[MAX_TEXT];
    channel_recv_text(side, setting);
    open_collecting(side, setting);
    own_region(side);
}

static void end_with_peer(struct side *side, mcax_remote_t *remote)
{
    mcax_detach(remote);
    dismiss_peer(side);
}

/* Connects twice, since a warning must come only once. */
static mcax_remote_t *attach_twice(struct side *side, const char *path)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote;
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    OK(mcax_disconnect(side->mcax, mcax_remote_owner(remote)));
    mcax_detach(remote);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    EXPECT_PART(path, mcax_remote_path(remote));
    return remote;
}

/* ---- From cma to copy ---- */

enum { BY_REGION, BY_MESSAGE, BY_CHOICE };

static void read_from_container(struct side *side)
{
    open_collecting(side, this_case->variant == BY_CHOICE ? "btl_smcuda_use_cma=false" : NULL);
    connect_sides(side);
    attach_on_any_path(side);
    EXPECT_PART("smcuda:mapped", mcax_remote_path(attach_on_any_path(side)));
    recv_pattern(side, TAG, SMALL, 1);
    EXPECT_TEXT("", take_lines());
    for (int round = 0; round < 2; round++) {
        if (this_case->variant == BY_MESSAGE)
            recv_pattern(side, TAG, LARGE, 2);
        else
            EXPECT_TEXT("smcuda:copy", mcax_remote_path(attach_on_any_path(side)));
    }
    if (this_case->variant == BY_CHOICE)
        EXPECT_TEXT("", take_lines());
    else
        expect_one_warning(
            text_of("(pid %d on %s, in another PID namespace)", (int)channel_recv(side), own_host_name()),
            "let the two processes share one");
    channel_barrier(side);
    close_context(side);
}

/* The child makes the PID namespace, and the grandchild is the first process in it. */
static void live_in_pid_namespace(struct side *side)
{
    const pid_t child = fork();
    if (child == 0) {
        EXPECT(unshare(CLONE_NEWPID | (geteuid() == 0 ? 0 : CLONE_NEWUSER)) == 0);
        if (fork() == 0) {
            read_from_container(side);
            _exit(EXIT_SUCCESS);
        }
    }
    int status = -1;
    EXPECT(wait(&status) > 0 && status == 0);
    if (child == 0)
        _exit(EXIT_SUCCESS);
}

static void serve_container(struct side *lead)
{
    open_collecting(lead, NULL);
    struct side side = start_peer(lead, 0);
    connect_sides(&side);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side.mcax, side.peer, TAG, NULL, 0));
    EXPECT_PART(", which is pid 1 in its own PID namespace)", mcax_last_error());

    publish_new_region(&side, 64 * KIB, MCAX_READ);
    publish_region(&side, buffer_of(&side, &library_memory, MIB, BLANK)->data, MIB, MCAX_READ);
    send_pattern(&side, TAG, SMALL, 1);
    for (int round = 0; round < 2; round++) {
        if (this_case->variant == BY_MESSAGE)
            send_pattern(&side, TAG, LARGE, 2);
        else
            publish_new_region(&side, MIB, MCAX_READ);
    }
    if (this_case->variant != BY_CHOICE)
        channel_send(&side, (uint64_t)getpid());
    channel_barrier(&side);
    dismiss_peer(&side);
}

static void connect_quietly(struct side *side)
{
    open_collecting(side, "btl_smcuda_use_cma=false");
    connect_sides(side);
}

static void read_btl_line(struct side *lead)
{
    open_collecting(lead, "verbose=1");
    struct side side = start_peer(lead, 0);
    connect_sides(&side);
    EXPECT_PART(text_of("btl smcuda: pid %d on %s: the path is copy", side.pid, own_host_name()), take_lines());
    dismiss_peer(&side);
}

/* ---- Two users and one folder ---- */

enum { OPEN_FOLDER, CLOSED_FOLDER, CLOSED_FOLDER_AND_NO_TCP };
enum { OTHER_USER = 61002 };

/* The lead stays root until it has loaded the plugins, and is root again afterwards. */
static void read_as_other_user(struct side *lead)
{
    if (geteuid() != 0)
        skip_case("only root can become another user");
    char folder[] = "/tmp/mcax-users-XXXXXX", key[MAX_TEXT];
    umask(022);
    EXPECT(mkdtemp(folder) && chmod(folder, this_case->variant == OPEN_FOLDER ? 01777 : 0700) == 0);
    open_collecting(lead, NULL);
    struct side side = start_peer(lead, 0);
    channel_send_text(&side, text_of("link_socket_dir=%s", folder));
    const char *denial = text_of("user %d has no permission to enter the peer's link_socket_dir, %s, which has mode "
                                 "0700, owner 0",
                                 OTHER_USER, folder);

    mcax_remote_t *remote = NULL;
    EXPECT(setresuid(OTHER_USER, OTHER_USER, 0) == 0);
    if (this_case->variant == OPEN_FOLDER) {
        remote = attach_twice(&side, "smcuda:copy");
        read_and_write(&side, remote);
        expect_one_warning("the kernel refuses CMA", "one user for both processes");
    } else if (this_case->variant == CLOSED_FOLDER) {
        remote = attach_twice(&side, "tcp:");
        expect_one_warning("falling back to the btl tcp", denial);
    } else {
        channel_recv_text(&side, key);
        EXPECT_STATUS(MCAX_UNREACHABLE, mcax_attach(side.mcax, key, &remote, NULL));
        EXPECT_PART(denial, mcax_last_error());
    }
    EXPECT(setresuid(0, 0, 0) == 0 && prctl(PR_SET_DUMPABLE, 1) == 0);
    end_with_peer(&side, remote);
    EXPECT(rmdir(folder) == 0);
}

/* ---- From smcuda to tcp, between containers ---- */

enum { CONTAINER, EMULATED_MACHINE, HIDDEN_FOLDER };

static void serve_from_own_network(struct side *side)
{
    enter_far_namespace(side);
    if (this_case->variant == CONTAINER)
        rename_host("container");
    if (this_case->variant == HIDDEN_FOLDER)
        run_shell("mount -t tmpfs tmpfs /dev/shm");
    serve(side);
}

static void read_from_other_network(struct side *lead)
{
    create_network(1);
    open_collecting(lead, NULL);
    struct side side = start_far_peer(lead, 0, 0, 1);
    channel_send_text(&side, this_case->variant == HIDDEN_FOLDER ? "link_socket_dir=/dev/shm" : "verbose=0");
    mcax_remote_t *remote = attach_twice(&side, "tcp:");
    if (this_case->variant == EMULATED_MACHINE)
        EXPECT_TEXT("", take_lines());
    else
        expect_one_warning(this_case->variant == CONTAINER ? "in a container with another network namespace"
                                                           : "is not visible here",
                           "name it in link_socket_dir");
    end_with_peer(&side, remote);
}

/* ---- A better btl that the peer lacks ---- */

#ifdef WITH_UCX
enum { UNABLE, EXCLUDED };

static void serve_without_ucx(struct side *side)
{
    setenv("UCX_NET_DEVICES", "absent0", 1);
    serve(side);
}

static void miss_ucx(struct side *lead)
{
    open_collecting(lead, "btl_ucx_priority=90");
    struct side side = start_peer(lead, 0);
    channel_send_text(&side, this_case->variant == UNABLE ? "btl=^smcuda" : "btl=tcp");
    mcax_remote_t *remote = attach_twice(&side, "tcp:");
    if (this_case->variant == UNABLE)
        expect_one_warning("because ucx cannot run there: ", "UCX_NET_DEVICES (absent0)");
    else
        EXPECT_TEXT("", take_lines());
    end_with_peer(&side, remote);
}
#endif

const struct test_case fallback_cases[] = {
    {"pid_namespace_warns_at_large_region",
     "Without CMA, the first large region warns; small ones and those from mcax_alloc do not.", serve_container,
     live_in_pid_namespace, BARE, BY_REGION},
    {"pid_namespace_warns_at_large_message", "So does the first large message.", serve_container, live_in_pid_namespace,
     BARE, BY_MESSAGE},
    {"chosen_copy_does_not_warn", "With btl_smcuda_use_cma=false nothing warns.", serve_container,
     live_in_pid_namespace, BARE, BY_CHOICE},
    {"btl_names_the_peer", "A btl's own line names the peer as the core does.", read_btl_line, connect_quietly, BARE},
    {"open_folder_admits_other_user",
     "Two users share memory through a folder that is open to both, whatever the umask.", read_as_other_user, serve,
     BARE, OPEN_FOLDER},
    {"closed_folder_warns", "A user who may not enter the folder gets tcp, and a warning with the folder's mode.",
     read_as_other_user, serve, BARE, CLOSED_FOLDER},
    {"closed_folder_fails_without_tcp", "With btl=smcuda, that is the error.", read_as_other_user, serve, BARE,
     CLOSED_FOLDER_AND_NO_TCP, .settings = {"btl=smcuda"}},
    {"container_on_this_machine_warns", "A container that is reached by tcp on one machine warns.",
     read_from_other_network, serve_from_own_network, BARE, CONTAINER},
    {"hidden_folder_warns", "So does a link_socket_dir that only the peer has mounted.", read_from_other_network,
     serve_from_own_network, BARE, HIDDEN_FOLDER},
    {"emulated_machine_does_not_warn", "A network namespace alone does not.", read_from_other_network,
     serve_from_own_network, BARE, EMULATED_MACHINE},
#ifdef WITH_UCX
    {"btl_that_cannot_run_there_warns", "A better btl that cannot run at the peer warns, with the peer's reason.",
     miss_ucx, serve_without_ucx, BARE, UNABLE, .settings = {"btl=^smcuda"}},
    {"excluded_btl_does_not_warn", "One that the peer has excluded does not.", miss_ucx, serve_without_ucx, BARE,
     EXCLUDED, .settings = {"btl=^smcuda"}},
#endif
    {0},
};
