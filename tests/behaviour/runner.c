/*
 * Runs the cases under Check, with one Check suite for each configuration and one TCase for each case.
 * To run a part of it, from the build folder:
 *
 *   CK_RUN_SUITE=smcuda:cma CK_RUN_CASE=probe_leaves_message_queued make check TESTS=tests/behaviour/behaviour
 *   CK_INCLUDE_TAGS=threaded make check TESTS=tests/behaviour/behaviour
 *
 * Other environment variables:
 *
 *   CK_VERBOSITY=verbose      names each test that passes
 *   MCAX_TEST_FULL=1          uses the full counts, sizes and time limits
 *   MCAX_TEST_PATIENCE_MS=N   treats a wait of N milliseconds as a hang
 *   MCAX_TEST_TRANSPORT=BTL   runs only that btl's configurations
 *   MCAX_TEST_THINNING=N      runs each case in only every Nth configuration of each btl, but in at least one,
 *                             and injects a fault at only every Nth call
 *   MCAX_TEST_TURN=N          shifts by N the turns of those configurations that take turns
 *   MCAX_TEST_STDIO=WHEN      has every process keep descriptors 0 to 2 `open`, start with them `closed`, or close them
 *                             after mcax_open (`closed-late`). Without it, the behaviour suite takes these in turn
 *   MCAX_TEST_SHARE=I/N       runs every Nth case, starting at index I, to split the suite into N shards
 *
 * For gdb or strace -f, this runs one case's lead directly, with no supervisor and no deadline:
 *
 *   MCAX_COMPONENT_PATH=components/smcuda/.libs tests/behaviour/behaviour --role smcuda:cma CASE lead
 */
#include "runner.h"

#include "verify/closed_stdio.h"
#include "verify/harness.h"

#include <check.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

/*
 * Check passes a loop test one number, _i. It encodes three indices, as
 * (case * MAX_CONFIGURATIONS + configuration) * STDIO_STATES + state.
 */
enum { MAX_CONFIGURATIONS = 100, STDIO_STATES = 3 };
static const char *const stdio_states[STDIO_STATES] = {"open", STDIO_CLOSED_AT_START, STDIO_CLOSED_AFTER_OPEN};

bool rotates_stdio;

/* MCAX_TEST_DRIVER names the folder of the mock driver. Only configurations with GPU memory may load it. */
static void choose_driver(const struct configuration *configuration)
{
    const char *folder = getenv("MCAX_TEST_DRIVER");
    setenv("CUDA_DOUBLE_NO_STALLS", "1", 0); /* so every case checks that no call that can wait stalls a context */
    if (folder && configuration->memory == &gpu_memory)
        setenv("LD_LIBRARY_PATH", folder, 1);
    else if (folder)
        unsetenv("LD_LIBRARY_PATH");
}

/*
 * A GIGABYTES case needs 9 GiB of memory, so parallel builds of one source tree run theirs one at a time. Locks the
 * source folder and returns the descriptor to close afterwards, or -1 if no lock is needed.
 */
static int lock_if_gigabytes(const struct test_case *test_case)
{
    const char *tree = getenv("MCAX_TEST_SRCDIR");
    int lock_fd = tree && (test_case->flags & GIGABYTES) ? open(tree, O_RDONLY | O_CLOEXEC) : -1;
    if (lock_fd >= 0)
        flock(lock_fd, LOCK_EX);
    return lock_fd;
}

START_TEST(case_passes)
{
    const struct test_case *test_case = case_at((size_t)_i / STDIO_STATES / MAX_CONFIGURATIONS);
    const struct configuration *configuration = configuration_at((size_t)_i / STDIO_STATES % MAX_CONFIGURATIONS);
    if (rotates_stdio)
        setenv(STDIO_VARIABLE, stdio_states[_i % STDIO_STATES], 1);
    const char *stdio_state = getenv(STDIO_VARIABLE);
    choose_driver(configuration);
    char *transcript = NULL;
    int lock_fd = lock_if_gigabytes(test_case);
    enum case_result result = case_run(test_case, configuration, &transcript);
    if (lock_fd >= 0)
        close(lock_fd);
    if (result != PASSED || *transcript)
        fprintf(stderr, "--- %s %s%s\n%s", configuration->name, test_case->name, result == SKIPPED ? " is skipped" : "",
                transcript);
    free(transcript);
    ck_assert_msg(result != FAILED, "%s breaks a promise%s%s: %s", configuration->name,
                  stdio_state ? " with " STDIO_VARIABLE "=" : "", stdio_state ? stdio_state : "",
                  test_case->description);
}
END_TEST

static bool is_selected(const struct configuration *configuration)
{
    const char *transport = getenv("MCAX_TEST_TRANSPORT");
    return !transport || (configuration->transport && strcmp(transport, configuration->transport) == 0);
}

static bool is_in_shard(size_t index)
{
    const char *shard = getenv("MCAX_TEST_SHARE"), *slash = shard ? strchr(shard, '/') : NULL;
    unsigned long count = slash ? strtoul(slash + 1, NULL, 10) : 0;
    return count == 0 || index % count == strtoul(shard, NULL, 10);
}

static size_t number_from_environment(const char *variable, size_t fallback)
{
    const char *text = getenv(variable);
    return text ? strtoul(text, NULL, 10) : fallback;
}

typedef bool runs_fn(size_t index, const struct configuration *configuration);

/*
 * Takes those configurations of `chosen`'s btl for which `is_candidate` holds. Returns whether `chosen` is among every
 * `step`th of them, of which there is always one. `start` rotates the choice.
 */
static bool is_picked(size_t index, const struct configuration *chosen, runs_fn *is_candidate, size_t step,
                      size_t start)
{
    size_t before = 0, all = 0;
    for (const struct configuration *other = configurations; other->name; other++) {
        bool counts =
            other->transport && strcmp(other->transport, chosen->transport) == 0 && is_candidate(index, other);
        all += counts;
        before += counts && other < chosen;
    }
    step = step < all ? step : all;
    return step <= 1 || (start + before) % step == 0;
}

static bool waits_for_turn(size_t index, const struct configuration *configuration)
{
    return configuration->takes_turns && case_applies(case_at(index), configuration);
}

/* Whoever names a suite or a case gets all that it has. */
static bool has_turn(size_t index, const struct configuration *configuration)
{
    if (configuration->is_full_only && !is_full_run() && !getenv("CK_RUN_SUITE"))
        return false;
    if (!waits_for_turn(index, configuration) || is_full_run() || getenv("CK_RUN_SUITE") || getenv("CK_RUN_CASE"))
        return case_applies(case_at(index), configuration);
    return is_picked(index, configuration, waits_for_turn, SIZE_MAX,
                     index + number_from_environment("MCAX_TEST_TURN", 0));
}

/* The thinning rotates more slowly than the turns do, so that it does not leave out the same configuration each time.
 */
static bool is_run(size_t index, const struct configuration *configuration)
{
    size_t step = thinning();
    return is_in_shard(index) && has_turn(index, configuration) &&
           (step <= 1 || is_picked(index, configuration, has_turn, step, index + index / 6));
}

/* A full run takes every state in the first configuration of each btl, in which every case runs. */
static void add_runs(TCase *tcase, size_t index, size_t configuration_index)
{
    const int first = (int)((index * MAX_CONFIGURATIONS + configuration_index) * STDIO_STATES);
    const int turn = (int)((index + configuration_index + number_from_environment("MCAX_TEST_TURN", 0)) % STDIO_STATES);
    if (rotates_stdio && is_full_run() && is_first_of_transport(configuration_at(configuration_index)) &&
        !(case_at(index)->flags & GIGABYTES))
        tcase_add_loop_test(tcase, case_passes, first, first + STDIO_STATES);
    else
        tcase_add_loop_test(tcase, case_passes, first + turn, first + turn + 1);
}

static Suite *suite_for(size_t configuration_index)
{
    const struct configuration *configuration = configuration_at(configuration_index);
    Suite *suite = suite_create(configuration->name);
    const struct test_case *test_case;
    for (size_t i = 0; (test_case = case_at(i)); i++) {
        if (!is_run(i, configuration))
            continue;
        TCase *tcase = tcase_create(test_case->name);
        add_runs(tcase, i, configuration_index);
        if (test_case->flags & THREADED)
            tcase_set_tags(tcase, "threaded");
        suite_add_tcase(suite, tcase);
    }
    return suite;
}

int main(int argc, char **argv)
{
    play_role_if_asked(argc, argv, NULL);
    rotates_stdio &= !getenv(STDIO_VARIABLE);

    SRunner *runner = srunner_create(NULL);
    for (size_t i = 0; configuration_at(i); i++)
        if (is_selected(configuration_at(i)))
            srunner_add_suite(runner, suite_for(i));
    srunner_set_fork_status(runner, CK_NOFORK); /* each case has processes and a deadline of its own */
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner), run = srunner_ntests_run(runner);
    srunner_free(runner);

    if (run == 0)
        fprintf(stderr, "No case was selected: see CK_RUN_SUITE, CK_RUN_CASE and CK_INCLUDE_TAGS.\n");
    return run > 0 && failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
