/* Tests of UCX's start: that it holds nothing up, which settings it gets, and that it disturbs no other user of UCX. */
#include "cluster.h"
#include "messages.h"
#include "ucx_settings.h"
#include "ucx_shim.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <uct/api/uct.h>
#include <unistd.h>

/* ---- A slow start ---- */

static __typeof__(ucp_init_version) *real_init;
static atomic_uint starts;
static atomic_bool may_start;

static ucs_status_t init_when_allowed(unsigned major, unsigned minor, const ucp_params_t *params,
                                      const ucp_config_t *config, ucp_context_h *context)
{
    starts++;
    while (!may_start)
        sleep_ms(1);
    return real_init(major, minor, params, config, context);
}

static void hold_up_start(void)
{
    real_init = (__typeof__(real_init))shim_ucx_call("ucp_init_version", (void *)init_when_allowed);
}

/* Starts a peer that dials the lead through ucx. */
static struct side start_dialler(struct side *side, unsigned number)
{
    struct side peer = start_peer(side, number);
    exchange_addresses(&peer);
    return peer;
}

static void greet_dialler(struct side *peer)
{
    mcax_message_t greeting;
    channel_barrier(peer);
    OK(mcax_recv(peer->mcax, MCAX_ANY_PEER, TAG + peer->number, NULL, 0, &greeting, NULL));
    peer->peer = greeting.from;
    EXPECT_TEXT("ucx", mcax_peer_transport(peer->mcax, peer->peer));
    exchange_messages(peer, LARGE);
    dismiss_peer(peer);
}

static void dial_lead(struct side *side)
{
    exchange_addresses(side);
    OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
    OK(mcax_send(side->mcax, side->peer, TAG + side->number, NULL, 0, NULL));
    channel_barrier(side);
    exchange_messages(side, LARGE);
}

/* Peer 1 asks for the start and dies during it. Peers 2 and 3 come meanwhile, and send their addresses first. */
static void serve_during_start(struct side *side)
{
    open_context(side, "btl=smcuda,ucx");
    struct side neighbour = start_peer(side, 0);
    connect_expecting(&neighbour, "smcuda");
    hold_up_start();
    struct side doomed = start_dialler(side, 1);
    EXPECT_SOON(starts > 0);
    struct side waiting[] = {start_dialler(side, 2), start_dialler(side, 3)};
    for (unsigned i = 0; i < COUNT_OF(waiting); i++)
        channel_barrier(&waiting[i]);
    kill_peer(&doomed);
    exchange_messages(&neighbour, LARGE);
    dismiss_peer(&neighbour);
    EXPECT_EQUAL(0, counter_of(side, "btl_ucx_workers_made"));

    may_start = true;
    for (unsigned i = 0; i < COUNT_OF(waiting); i++)
        greet_dialler(&waiting[i]);
    EXPECT_EQUAL(counter_of(side, "btl_ucx_workers"), counter_of(side, "btl_ucx_workers_made"));
}

/* A side sends its address in the same step in which it counts its workers. */
static void tell_of_own_start(struct side *side)
{
    EXPECT_SOON(counter_of(side, "btl_ucx_workers") > 0);
    channel_barrier(side);
}

static void come_during_start(struct side *side)
{
    if (side->number == 0) {
        open_context(side, "btl=smcuda");
        connect_expecting(side, "smcuda");
        exchange_messages(side, LARGE);
        return;
    }
    open_context(side, NULL);
    exchange_addresses(side);
    OK(mcax_connect(side->mcax, side->address, &side->peer, side->done));
    tell_of_own_start(side);
    OK(await(side->done));
    OK(mcax_send(side->mcax, side->peer, TAG + side->number, NULL, 0, NULL));
    channel_barrier(side);
    exchange_messages(side, LARGE);
}

static void close_during_start(struct side *side)
{
    open_context(side, NULL);
    hold_up_start();
    struct side peer = start_dialler(side, 0);
    EXPECT_SOON(starts > 0);
    kill_peer(&peer);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_close(side->mcax, MOMENT_MS));
    may_start = true;
    close_context(side);
}

static void open_and_dial(struct side *side)
{
    open_context(side, NULL);
    dial_lead(side);
}

enum { SUSPENSION_MS = 9000 }; /* twice the peer's connect_timeout, and more */

static void suspend_dialler(struct side *side)
{
    open_context(side, "btl=tcp,ucx");
    hold_up_start();
    struct side peer = start_dialler(side, 0);
    EXPECT_SOON(starts > 0);
    stop_peer(&peer);
    may_start = true;
    sleep_ms(SUSPENSION_MS);
    resume_peer(&peer);
    greet_dialler(&peer);
}

static void dial_with_little_time(struct side *side)
{
    setenv("MCAX_CONNECT_TIMEOUT", "4s", 1);
    open_context(side, "btl=tcp,ucx");
    dial_lead(side);
}

/* ---- Forks ---- */

#define FIND(library, name) ((__typeof__(name) *)dlsym(library, #name))

static __typeof__(ucp_config_read) *real_config_read;

static ucs_status_t read_config_when_allowed(const char *prefix, const char *file, ucp_config_t **config)
{
    starts++;
    while (!may_start)
        sleep_ms(1);
    return real_config_read(prefix, file, config);
}

static void *open_second_context(void *side)
{
    open_context(side, NULL);
    close_context(side);
    return NULL;
}

/* ThreadSanitizer ends a forked child that starts a thread, as ucp_init does. Listing the components starts none. */
static bool can_load_ucx_modules(void)
{
    void *libucp = dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD);
    uct_component_h *components;
    return FIND(libucp, uct_query_components)(&components, &(unsigned){0}) == UCS_OK;
}

static void fork_during_load(struct side *side)
{
    struct side second = *side;
    open_context(side, NULL);
    real_config_read = (__typeof__(real_config_read))shim_ucx_call("ucp_config_read", (void *)read_config_when_allowed);
    pthread_t opener;
    EXPECT(pthread_create(&opener, NULL, open_second_context, &second) == 0);
    EXPECT_SOON(starts > 0);
    const pid_t child = fork();
    if (child == 0) {
        mcax_t *mcax;
        may_start = true;
        alarm((unsigned)patience_ms() / 1000);
        setenv("MCAX_BTL", "ucx", 1);
        _exit(mcax_open(NULL, &mcax) == MCAX_OK || !strstr(mcax_last_error(), "forked") || !can_load_ucx_modules());
    }
    may_start = true;
    int status;
    EXPECT(pthread_join(opener, NULL) == 0 && waitpid(child, &status, 0) == child);
    EXPECT_EQUAL(0, status);
}

static __typeof__(ucp_worker_destroy) *real_destroy;
static atomic_uint destroyed_workers;

/*
 * Closing a descriptor takes it out of an epoll set only if no forked child has a copy. Otherwise the dead worker's
 * last event would end every later sleep at once.
 */
static void destroy_unwatched_worker(ucp_worker_h worker)
{
    int fd;
    EXPECT(FIND(dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD), ucp_worker_get_efd)(worker, &fd) == UCS_OK);
    run_shell("! grep -s '^tfd: *%d ' /proc/%d/fdinfo/* | grep .", fd, getpid());
    destroyed_workers++;
    real_destroy(worker);
}

static void watch_workers_end(struct side *side)
{
    const uint64_t workers = counter_of(side, "btl_ucx_workers");
    real_destroy = (__typeof__(real_destroy))shim_ucx_call("ucp_worker_destroy", (void *)destroy_unwatched_worker);
    dismiss_peer(side);
    close_context(side);
    EXPECT(workers > 0 && destroyed_workers == workers);
}

static void stay_idle(struct side *side)
{
    (void)side;
}

/* ---- Settings ---- */

enum { IN_VARIABLES, IN_FILE };

static void connect_with_own_settings(struct side *side)
{
    char folder[] = "/tmp/mcax-ucx-XXXXXX";
    if (this_case->variant == IN_FILE) {
        EXPECT(mkdtemp(folder) && setenv("UCX_CONFIG_DIR", folder, 1) == 0);
        run_shell("printf 'UCX_RCACHE_ENABLE=y\\n' >%s/ucx.conf", folder);
    } else {
        EXPECT(setenv("UCX_RCACHE_ENABLE", "y", 1) == 0 && setenv("UCX_USE_MT_MUTEX", "n", 1) == 0);
    }
    setenv("UCX_WARN_UNUSED_ENV_VARS", "n", 1);
    setenv("UCX_LOG_LEVEL", "warn", 1); /* so that UCX's complaint about any setting would be a second line */
    open_context(side, NULL);
    if (this_case->variant == IN_FILE)
        run_shell("rm -r %s", folder);
    record_ucx_settings();
    *side = start_peer(side, 0);
    begin_log_capture();
    connect_sides(side);
    expect_log("ignoring UCX_RCACHE_ENABLE=y");
    expect_ucx_setting("UCX_RCACHE_ENABLE=n");
    expect_ucx_setting("UCX_MEMTYPE_REG_WHOLE_ALLOC_TYPES=");
    expect_ucx_setting(this_case->variant == IN_FILE ? "UCX_USE_MT_MUTEX=y" : "UCX_USE_MT_MUTEX=n");
}

static void connect_with_plain_settings(struct side *side)
{
    unsetenv("UCX_RCACHE_ENABLE");
    open_and_connect(side, NULL);
}

/* ---- Another user of the same UCX ---- */

enum { OTHER_FIRST, OTHER_SECOND };

/* UCX warns of a device that does not exist, which gives each user a line of its own in the log. */
static void start_other_user(const char *devices)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    void *libucp = dlopen("libucp.so.0", RTLD_NOW);
    ucp_config_t *config;
    static ucp_context_h contexts[2]; /* they last until the process exits, as an application's may */
    static ucp_worker_h workers[2];
    const size_t i = contexts[0] != NULL;
    EXPECT(libucp && FIND(libucp, ucp_config_read)(NULL, NULL, &config) == UCS_OK);
    EXPECT(FIND(libucp, ucp_config_modify)(config, "NET_DEVICES", devices) == UCS_OK);
    EXPECT(FIND(libucp, ucp_init_version)(1, 13, &params, config, &contexts[i]) == UCS_OK);
    FIND(libucp, ucp_config_release)(config);
    EXPECT(FIND(libucp, ucp_worker_create)(contexts[i], &(ucp_worker_params_t){0}, &workers[i]) == UCS_OK);
}

static int capture_stdout(void)
{
    const int file = memfd_create("stdout", MFD_CLOEXEC);
    EXPECT(file >= 0 && dup2(file, STDOUT_FILENO) == STDOUT_FILENO);
    return file;
}

static size_t count_lines_with(int file, const char *part)
{
    char text[4 * MAX_TEXT] = "", *rest = text;
    EXPECT(fflush(stdout) == 0 && pread(file, text, sizeof text - 1, 0) >= 0);
    set_failure_note("stdout has: %s", text);
    size_t count = 0;
    for (const char *line; (line = strtok_r(rest, "\n", &rest)) != NULL;)
        count += strstr(line, part) != NULL;
    return count;
}

/* Both sides do this, so that they have the same release of UCX. */
static void live_beside_application(struct side *side)
{
    const int output = capture_stdout();
    setenv("UCX_NET_DEVICES", "lo,of_mcax", 1);
    setenv("UCX_MEM_EVENTS", "no", 1); /* a sanitizer has hooks of its own */
    if (this_case->variant == OTHER_FIRST)
        start_other_user("lo,of_application");
    open_and_connect(side, NULL);
    if (this_case->variant == OTHER_SECOND)
        start_other_user("lo,of_application");
    exchange_messages(side, LARGE);
    channel_barrier(side);
    if (is_lead(side))
        dismiss_peer(side);
    close_context(side);
    start_other_user("lo,of_application_later");
    EXPECT_EQUAL(2, count_lines_with(output, "of_application"));
    EXPECT_EQUAL(2, count_lines_with(output, ""));
}

static void *run_other_user(void *unused)
{
    start_other_user("lo");
    return unused;
}

/* UCX logs that it tries a module even if it was built without it. The btl's own loader is on the stack meanwhile. */
static void start_together_with_application(struct side *side)
{
    const int output = capture_stdout();
    setenv("UCX_MODULE_LOG_LEVEL", "warn", 1);
    open_context(side, NULL);
    unsetenv("UCX_MODULE_LOG_LEVEL");
    hold_up_start();
    struct side peer = start_dialler(side, 0);
    EXPECT_SOON(starts > 0);
    pthread_t other;
    EXPECT(pthread_create(&other, NULL, run_other_user, NULL) == 0);
    sleep_ms(4 * MOMENT_MS);
    may_start = true;
    EXPECT(pthread_join(other, NULL) == 0);
    greet_dialler(&peer);
    EXPECT(count_lines_with(output, "libuct_cuda.so") > 0);
}

/* Open MPI patches the allocator, which a sanitizer does not survive. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
static void live_beside_open_mpi(struct side *side)
{
    static const char *const settings[][2] = {{"OMPI_MCA_pml", "ucx"},
                                              {"OMPI_MCA_pml_ucx_tls", "any"},
                                              {"OMPI_MCA_pml_ucx_devices", "any"},
                                              {"OMPI_MCA_btl", "self"},
                                              {"OMPI_MCA_ess_singleton_isolated", "1"}};
    const int output = capture_stdout();
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        setenv(settings[i][0], settings[i][1], 1);
    void *mpi = dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL);
    EXPECT(mpi && ((int (*)(int *, char ***))dlsym(mpi, "MPI_Init"))(NULL, NULL) == 0);
    EXPECT(dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD) != NULL);
    open_and_connect(side, "launch=^pmix");
    exchange_messages(side, LARGE);
    EXPECT(((int (*)(void))dlsym(mpi, "MPI_Finalize"))() == 0);
    exchange_messages(side, LARGE);
    EXPECT_EQUAL(0, count_lines_with(output, ""));
}
#endif

const struct test_case ucx_startup_cases[] = {
    {"context_works_while_ucx_starts",
     "While UCX starts, other peers are served, and those that wait for it may send their address or die.",
     serve_during_start, come_during_start, BARE | THREADED},
    {"close_waits_for_ucx_to_start", "A context that is closed while UCX starts stays whole until that has ended.",
     close_during_start, open_and_dial, BARE | THREADED},
    {"suspension_does_not_cost_ucx_its_turn",
     "Time for which a process is suspended does not count towards ucx's half of connect_timeout.", suspend_dialler,
     dial_with_little_time, BARE | FULL_ONLY, .settings = {"btl_ucx_priority=70", "connect_timeout=600s"}},
    {"child_forked_during_load_declines",
     "A child that is forked while another thread loads UCX refuses the btl at once, and can still use UCX itself.",
     fork_during_load, NULL, BARE | THREADED},
    {"destroyed_workers_wake_nobody", "A worker leaves the context's epoll set before its descriptor is closed.",
     watch_workers_end, stay_idle},
    {"variables_cannot_turn_on_ucx_cache",
     "UCX_RCACHE_ENABLE is overridden with a warning, and a harmless variable wins.", connect_with_own_settings,
     connect_with_plain_settings, BARE, IN_VARIABLES},
    {"file_cannot_turn_on_ucx_cache", "The same setting in ucx.conf is overridden too.", connect_with_own_settings,
     connect_with_plain_settings, BARE, IN_FILE},
    {"earlier_user_of_ucx_keeps_its_log", "An application that has started UCX keeps its log, and gets none of mcax's.",
     live_beside_application, live_beside_application, BARE, OTHER_FIRST},
    {"later_user_of_ucx_keeps_its_log",
     "An application that starts UCX after mcax keeps its log, even after mcax_close.", live_beside_application,
     live_beside_application, BARE, OTHER_SECOND},
    {"simultaneous_user_of_ucx_gets_cuda", "An application that starts UCX while mcax does gets the CUDA modules.",
     start_together_with_application, open_and_dial, BARE | THREADED},
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    {"ucx_outlives_open_mpi", "mcax works beside Open MPI on the same UCX, and after MPI_Finalize, and prints nothing.",
     live_beside_open_mpi, live_beside_open_mpi, BARE},
#endif
    {0},
};
