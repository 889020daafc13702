/* The library in a process that has closed descriptors 0 to 2. This program also runs the cases of health_checks.c. */
#include "verify/closed_stdio.h"
#include "verify/harness.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <mcax/component.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

extern const struct test_case health_check_cases[];

struct configuration configurations[] = {
    {.name = "smcuda",
     .settings = {"btl=smcuda"},
     .memory = &library_memory,
     .transport = "smcuda",
     .skipped_tables = (const struct test_case *const[]){health_check_cases, NULL}},
#ifdef WITH_TCP
    {.name = "tcp", .settings = {"btl=tcp", "btl_tcp_if_include=lo"}, .memory = &malloc_memory, .transport = "tcp"},
#endif
#ifdef WITH_UCX
    {.name = "ucx",
     .settings = {"btl=ucx", "btl_ucx_rma=native"},
     .variable = "UCX_TLS=tcp",
     .memory = &malloc_memory,
     .transport = "ucx"},
#endif
    {0},
};

/* Stricter than expect_stdio_still_closed, since a placeholder does not pass. */
static bool are_numbers_free(void)
{
    return fcntl(STDIN_FILENO, F_GETFD) < 0 && fcntl(STDOUT_FILENO, F_GETFD) < 0 && fcntl(STDERR_FILENO, F_GETFD) < 0;
}

/* ---- The guard ---- */

static void open_under_guards(struct side *side)
{
    open_context(side, NULL);
    close_stdio();
    mcax_guard_stdio();
    mcax_guard_stdio();
    mcax_unguard_stdio(-1);
    const int fd = eventfd(0, EFD_CLOEXEC);
    EXPECT(fd > STDERR_FILENO && close(fd) == 0);
    EXPECT(read(STDIN_FILENO, &(char){0}, 1) < 0 && errno == EBADF);
    EXPECT(write(STDOUT_FILENO, "", 1) < 0 && errno == EBADF);
    expect_stdio_still_closed();

    const pid_t child = fork();
    if (child == 0)
        _exit(!are_numbers_free());
    int status = -1;
    EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);

    errno = EXDEV;
    EXPECT(mcax_unguard_stdio(-1) == -1 && errno == EXDEV);
    EXPECT(are_numbers_free());
}

static void change_stdio_under_guard(struct side *side)
{
    open_context(side, NULL);
    mcax_guard_stdio();
    close_stdio();
    const int low = eventfd(0, 0), moved = mcax_unguard_stdio(low);
    EXPECT(low == STDIN_FILENO && moved > STDERR_FILENO && are_numbers_free());
    EXPECT_EQUAL(FD_CLOEXEC, fcntl(moved, F_GETFD));

    mcax_guard_stdio();
    EXPECT(dup2(moved, STDOUT_FILENO) == STDOUT_FILENO);
    mcax_unguard_stdio(-1);
    EXPECT(eventfd_write(STDOUT_FILENO, 1) == 0 && close(STDOUT_FILENO) == 0 && are_numbers_free());
}

static void *guard_while_cancelled(void *has_returned)
{
    pthread_cancel(pthread_self());
    mcax_guard_stdio();
    mcax_unguard_stdio(-1);
    *(bool *)has_returned = true;
    return NULL;
}

/* A thread that ended inside the guard would keep its mutex, and every later fork in the process would hang. */
static void cancel_under_guard(struct side *side)
{
    open_context(side, NULL);
    close_stdio();
    pthread_t thread;
    bool has_returned = false;
    EXPECT(pthread_create(&thread, NULL, guard_while_cancelled, &has_returned) == 0 && pthread_join(thread, NULL) == 0);
    EXPECT(has_returned && are_numbers_free());
}

/* ---- Daemons ---- */

static void use_connection(struct side *side)
{
    exchange_messages(side, LARGE);
    publish_new_region(side, MIB, READ_WRITE);
    read_and_write(side, attach_on_any_path(side));
    channel_barrier(side);
}

/* The variant says that the application loads UCX itself. */
static void load_ucx_if_asked(void)
{
    if (this_case->variant && strcmp(this_configuration->transport, "ucx") == 0)
        EXPECT(setenv("UCX_MEM_EVENTS", "no", 1) == 0 && dlopen("libucp.so.0", RTLD_NOW));
}

static void serve(struct side *side)
{
    load_ucx_if_asked();
    close_stdio();
    open_and_connect(side, "verbose=3");
    use_connection(side);
}

static atomic_bool must_stop;

static void print_until_stopped(struct side *side)
{
    (void)side;
    while (!must_stop) {
        expect_stdio_still_closed();
        EXPECT(write(STDOUT_FILENO, "printed\n", 8) < 0 && errno == EBADF);
        sched_yield();
    }
}

static void connect_while_printing(struct side *side)
{
    struct threads printer;
    load_ucx_if_asked();
    close_stdio();
    start_threads(&printer, side, 1, print_until_stopped);
    open_and_connect(side, "verbose=3");
    use_connection(side);
    dismiss_peer(side);
    close_context(side);
    must_stop = true;
    join_threads(&printer);
    EXPECT(are_numbers_free());
}

static bool opens_as(int wanted)
{
    const int fd = memfd_create("log", 0);
    EXPECT(fd == wanted || close(fd) == 0);
    return fd == wanted;
}

/* The library opens descriptors between the closing and the reopening, and again after it. */
static void reopen_stdio(struct side *side)
{
    open_context(side, NULL);
    close_stdio();
    *side = start_peer(side, 0);
    connect_sides(side);
    use_connection(side);
    dismiss_peer(side);
    await_loss(side);

    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        EXPECT_SOON(opens_as(fd));
    void *block;
    OK(mcax_alloc(side->mcax, MIB, &block));
    OK(mcax_close(side->mcax, patience_ms()));
    side->mcax = NULL;
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        EXPECT(write(fd, "x", 1) == 1 && lseek(fd, 0, SEEK_END) == 1);
    close_stdio();
}

static const struct test_case stdio_cases[] = {
    {"guard_holds_closed_numbers",
     "Under a guard, 0 to 2 act as closed but are not given out. They are free after it, and in a forked child.",
     open_under_guards, NULL, BARE | FIRST_ONLY},
    {"guard_allows_changes", "The application may close or replace 0 to 2 while a guard is held.",
     change_stdio_under_guard, NULL, BARE | FIRST_ONLY},
    {"guard_is_not_cancelled", "The guard has no cancellation point.", cancel_under_guard, NULL, BARE | FIRST_ONLY},
    {"printing_reaches_nothing", "A thread that prints to a closed stdout never reaches a descriptor of the library's.",
     connect_while_printing, serve, BARE},
    {"printing_with_own_ucx", "The same holds if the application has loaded UCX first.", connect_while_printing, serve,
     BARE, true},
    {"daemon_gets_numbers_back", "Files that a daemon opens later get the numbers 0 to 2, and the library leaves them.",
     reopen_stdio, serve, BARE},
    {0},
};

const struct test_case *const case_tables[] = {stdio_cases, health_check_cases, NULL};
