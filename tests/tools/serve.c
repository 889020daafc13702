/* Tests of `mcax serve`: which files it refuses, when it exits, and what it does when its file changes. */
#include "shell.h"

#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#define MAKE_FILE "head -c 8M /dev/urandom > in; "

START_TEST(what_cannot_be_served_is_refused_with_the_cause)
{
    static const char *const refusals[][2] = {
        {"missing", "cannot open 'missing': No such file"}, {"secret", "cannot open 'secret': Permission denied"},
        {"fifo", "'fifo' is not a regular file"},           {"/dev/zero", "is not a regular file"},
        {"/proc/self/status", "is not a regular file"},
    };
    expect_success("echo > secret; chmod 0 secret; mkfifo fifo");
    drop_permission_override();
    for (size_t i = 0; i < sizeof refusals / sizeof *refusals; i++) {
        setenv("FILE", refusals[i][0], 1);
        expect_output("mcax serve $FILE | mcax fetch out" STATUSES "; test ! -e out", "1 1\n", refusals[i][1]);
    }
}
END_TEST

START_TEST(a_key_in_a_file_serves_one_fetch)
{
    struct job server;
    use_path(_i);
    start_server(&server, MAKE_FILE "exec mcax $MCA --mca link_interfaces lo serve in > key");
    expect_success("mcax $MCA fetch out < key && cmp in out");
    expect_end(&server, 0, "");
    ck_assert_str_eq(server.err, "");
    expect_output("wc -lw < key | xargs", "1 1\n", "");
    expect_output("mcax $MCA fetch again < key 2> said; echo $?; head -1 said; grep -c NAT said; true",
                  "1\nmcax fetch: 'mcax serve' has probably exited; without --keep it ends after one fetch\n0\n", "");
}
END_TEST

START_TEST(a_fetch_that_cannot_connect_gives_the_cause_first)
{
    struct job server;
    start_server(&server, MAKE_FILE "exec mcax serve in > key");
    expect("mcax --mca btl self fetch out < key", 1, "fetch: cannot reach 'mcax serve': no transport reaches the peer");
    expect_success("mcax fetch out < key");
    expect_end(&server, 0, "");
}
END_TEST

START_TEST(a_key_may_pass_through_other_programs)
{
    expect_success(MAKE_FILE "mcax serve in | cat | mcax fetch out && cmp in out");
    expect_success("mcax serve in | head -1 | (sleep 0.5; mcax fetch late) && cmp in late");
}
END_TEST

START_TEST(the_server_keeps_waiting_after_a_killed_or_failed_fetch)
{
    struct job server;
    struct blocked_fetch fetch;
    use_path(_i);
    start_server(&server, MAKE_FILE "exec mcax $MCA serve in > key");
    start_blocked_fetch(&fetch);
    kill(fetch.job.pid, SIGKILL);
    expect_end(&fetch.job, 128 + SIGKILL, "");
    expect("mcax $MCA fetch - < key > /dev/full", 1, "No space left");

    expect_success("mcax $MCA fetch out < key && cmp in out");
    expect_end(&server, 0, "a fetch ended before it had finished");
}
END_TEST

START_TEST(keep_serves_fetches_side_by_side_until_interrupted)
{
    struct job server;
    struct blocked_fetch slow;
    use_path(_i);
    start_server(&server, MAKE_FILE "exec mcax $MCA serve in --keep > key");
    start_blocked_fetch(&slow);
    expect_success("seq 4 | xargs -P4 -I@ sh -c 'mcax $MCA fetch out@ < key && cmp in out@'");
    drain_fetch(&slow, SIZE_MAX);
    expect_end(&slow.job, 0, "8 MiB");

    ck_assert(is_running(&server));
    kill(server.pid, _i == PATH_COPY ? SIGTERM : SIGINT);
    expect_end(&server, 0, "");
}
END_TEST

START_TEST(a_stopped_fetch_does_not_keep_the_server_from_ending)
{
    struct job server;
    struct blocked_fetch stopped;
    use_path(_i);
    start_server(&server, MAKE_FILE "exec mcax $MCA serve in > key");
    start_blocked_fetch(&stopped);
    kill(stopped.job.pid, SIGSTOP);
    expect_success("mcax $MCA fetch out < key && cmp in out");
    expect_end(&server, 0, "");

    kill(stopped.job.pid, SIGCONT);
    drain_fetch(&stopped, SIZE_MAX);
    expect_end(&stopped.job, 1, "cannot get the file from 'mcax serve'");
}
END_TEST

START_TEST(a_key_that_cannot_be_delivered_ends_the_server)
{
    expect(MAKE_FILE "mcax serve in >&-", 1, "cannot write the key to standard output");
    expect("mcax serve in > /dev/full", 1, "cannot write the key to standard output");
    expect("mcax serve --keep in | true", 1, "the key");
    expect("mcax serve --keep in | until read -rt 0; do sleep 0.01; done", 1, "without reading it");
}
END_TEST

static const char *const failing_pipelines[][3] = {
    {"mcax serve in | mcax fetch missing/out" STATUSES, "1 1\n", "the key"},
    {"mcax serve in | mcax fetch - > /dev/full" STATUSES, "1 1\n", "no fetch has finished"},
    {"mcax serve in | mcax fetch - | head -c 1 > /dev/null" STATUSES, "1 1 0\n", "Broken pipe"},
    /* The key is read, but nobody connects. */
    {"mcax serve in | read -r" STATUSES, "1 0\n", "no fetch has finished"},
    /* cat stands in for ssh: it notices that the fetch has exited only when it next writes. */
    {"mcax serve in | cat | mcax fetch - > /dev/full" STATUSES, "1 141 1\n", "no fetch has finished"},
};

START_TEST(a_pipeline_whose_reader_fails_ends)
{
    expect_success(MAKE_FILE);
    expect_output(failing_pipelines[_i][0], failing_pipelines[_i][1], failing_pipelines[_i][2]);
}
END_TEST

static const char *const changes[] = {"truncate -s 100 in", "truncate -s -1 in",
                                      "echo new | dd of=in conv=notrunc status=none"};

START_TEST(a_file_that_shrinks_or_changes_during_a_fetch_fails_both_sides)
{
    struct job server;
    struct blocked_fetch fetch;
    use_path(_i % PATHS);
    start_server(&server, MAKE_FILE "touch -d yesterday in; exec mcax $MCA serve in > key");
    start_blocked_fetch(&fetch);
    expect_success(changes[_i / PATHS]);
    drain_fetch(&fetch, SIZE_MAX);
    expect_end(&server, 1, "'in' changed");
    expect_end(&fetch.job, 1, "the file changed");
}
END_TEST

START_TEST(a_file_that_shrank_before_the_fetch_harms_no_output)
{
    struct job server;
    start_server(&server, MAKE_FILE "exec mcax serve --keep in > key");
    expect_output("echo older > out; : > in; mcax fetch out < key; echo $?; cat out", "1\nolder\n", "the file changed");
    expect_end(&server, 1, "'in' changed");
}
END_TEST

START_TEST(a_file_that_is_removed_is_still_served)
{
    struct job server;
    start_server(&server, "seq 1000 > in; exec mcax serve in > key");
    expect_success("rm in; mcax fetch out < key && seq 1000 | cmp - out");
    expect_end(&server, 0, "");
}
END_TEST

void add_serve_tests(Suite *suite)
{
    TCase *tests = add_case(suite, "serve");
    tcase_add_test(tests, what_cannot_be_served_is_refused_with_the_cause);
    tcase_add_loop_test(tests, a_key_in_a_file_serves_one_fetch, 0, PATHS);
    tcase_add_test(tests, a_fetch_that_cannot_connect_gives_the_cause_first);
    tcase_add_test(tests, a_key_may_pass_through_other_programs);
    tcase_add_loop_test(tests, the_server_keeps_waiting_after_a_killed_or_failed_fetch, 0, PATHS);
    tcase_add_loop_test(tests, keep_serves_fetches_side_by_side_until_interrupted, 0, PATHS);
    tcase_add_loop_test(tests, a_stopped_fetch_does_not_keep_the_server_from_ending, 0, PATHS);
    tcase_add_test(tests, a_key_that_cannot_be_delivered_ends_the_server);
    tcase_add_loop_test(tests, a_pipeline_whose_reader_fails_ends, 0,
                        sizeof failing_pipelines / sizeof *failing_pipelines);
    tcase_add_loop_test(tests, a_file_that_shrinks_or_changes_during_a_fetch_fails_both_sides, 0,
                        PATHS * (sizeof changes / sizeof *changes));
    tcase_add_test(tests, a_file_that_shrank_before_the_fetch_harms_no_output);
    tcase_add_test(tests, a_file_that_is_removed_is_still_served);
}
