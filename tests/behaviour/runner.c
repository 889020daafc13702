/*
 * The behaviour suite under Check: a Check suite for each configuration, and in it a test case for each row.
 * To run a part of it, from the build folder:
 *
 *   CK_RUN_SUITE=smcuda:cma CK_RUN_CASE=probe_leaves_message_queued make check TESTS=tests/behaviour/behaviour
 *   CK_INCLUDE_TAGS=threaded make check TESTS=tests/behaviour/behaviour
 *
 * CK_VERBOSITY=verbose names each test that passes, and MCAX_TEST_FULL=1 gives full counts, sizes and time limits.
 * MCAX_TEST_PATIENCE_MS replaces the timeout that only a fault can reach. MCAX_TEST_TRANSPORT runs one btl's
 * configurations, MCAX_TEST_THINNING=N each case in every Nth configuration, and MCAX_TEST_SHARE=I/N every Nth case,
 * from the Ith. For gdb or strace -f, this runs one case's lead directly, with no deadline:
 *
 *   MCAX_COMPONENT_PATH=components/smcuda/.libs tests/behaviour/behaviour --role smcuda:cma CASE lead
 */
#include "verify/harness.h"

#include <check.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

/* Check hands a test one number, which has to name both the case and the configuration. */
enum { MAX_CONFIGURATIONS = 100 };

/* GPU memory comes from the driver in MCAX_TEST_DRIVER, if that is set. Other cases must meet no driver of ours. */
static void choose_driver(const struct configuration *configuration)
{
    const char *folder = getenv("MCAX_TEST_DRIVER");
    if (folder && configuration->memory == &gpu_memory)
        setenv("LD_LIBRARY_PATH", folder, 1);
    else if (folder)
        unsetenv("LD_LIBRARY_PATH");
}

/* A case of gigabytes takes 9 GiB, so the builds of one tree run theirs in turn. Closing the result ends the turn. */
static int wait_for_turn(const struct behaviour *behaviour)
{
    const char *tree = getenv("MCAX_TEST_SRCDIR");
    int turn = tree && (behaviour->flags & GIGABYTES) ? open(tree, O_RDONLY | O_CLOEXEC) : -1;
    if (turn >= 0)
        flock(turn, LOCK_EX);
    return turn;
}

START_TEST(keeps_promise)
{
    const struct behaviour *behaviour = behaviour_at((size_t)_i / MAX_CONFIGURATIONS);
    const struct configuration *configuration = configuration_at((size_t)_i % MAX_CONFIGURATIONS);
    choose_driver(configuration);
    char *transcript = NULL;
    int turn = wait_for_turn(behaviour);
    enum verdict verdict = behaviour_run(behaviour, configuration, &transcript);
    if (turn >= 0)
        close(turn);
    if (verdict != PASSED || *transcript)
        fprintf(stderr, "--- %s %s%s\n%s", configuration->name, behaviour->name,
                verdict == SKIPPED ? " is skipped" : "", transcript);
    free(transcript);
    ck_assert_msg(verdict != FAILED, "%s breaks a promise: %s", configuration->name, behaviour->promise);
}
END_TEST

static bool is_selected(const struct configuration *configuration)
{
    const char *transport = getenv("MCAX_TEST_TRANSPORT");
    return !transport || strcmp(transport, configuration->transport) == 0;
}

static bool is_in_share(size_t index)
{
    const char *share = getenv("MCAX_TEST_SHARE"), *slash = share ? strchr(share, '/') : NULL;
    unsigned long count = slash ? strtoul(slash + 1, NULL, 10) : 0;
    return count == 0 || index % count == strtoul(share, NULL, 10);
}

/* Cases take turns, so that every case and every configuration still runs. */
static bool is_thinned_out(size_t index, size_t configuration_index)
{
    const char *thinning = getenv("MCAX_TEST_THINNING");
    size_t step = thinning ? strtoul(thinning, NULL, 10) : 1, before = 0, all = 0;
    for (size_t i = 0; configuration_at(i); i++) {
        bool applies = is_selected(configuration_at(i)) && behaviour_applies(behaviour_at(index), configuration_at(i));
        all += applies;
        before += applies && i < configuration_index;
    }
    return step > 1 && all > step && (index + before) % step != 0;
}

static Suite *suite_for(size_t configuration_index)
{
    const struct configuration *configuration = configuration_at(configuration_index);
    Suite *suite = suite_create(configuration->name);
    const struct behaviour *behaviour;
    for (size_t i = 0; (behaviour = behaviour_at(i)); i++) {
        if (!behaviour_applies(behaviour, configuration) || !is_in_share(i) || is_thinned_out(i, configuration_index))
            continue;
        TCase *test_case = tcase_create(behaviour->name);
        int number = (int)(i * MAX_CONFIGURATIONS + configuration_index);
        tcase_add_loop_test(test_case, keeps_promise, number, number + 1);
        if (behaviour->flags & THREADED)
            tcase_set_tags(test_case, "threaded");
        suite_add_tcase(suite, test_case);
    }
    return suite;
}

int main(int argc, char **argv)
{
    play_role_if_asked(argc, argv, NULL);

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
