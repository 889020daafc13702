/* Tests of the programs in contrib/examples. */
#include "shell.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>

START_TEST(the_message_arrives)
{
    ck_assert_str_eq(expect_success("message | message 'some text'")->err, "received: some text\n");
}
END_TEST

START_TEST(the_message_example_reports_a_bad_address)
{
    expect("echo nonsense | message text", 1, "address");
    expect("message text", 1, "address");
}
END_TEST

START_TEST(the_message_example_fits_in_30_lines)
{
    expect_success("test $(wc -l < \"$MCAX_TEST_SRCDIR/contrib/examples/message.c\") -le 30");
}
END_TEST

START_TEST(the_readme_shows_the_message_example_as_it_is)
{
    expect_success("cd \"$MCAX_TEST_SRCDIR\" && "
                   "sed -n '/^```c$/,/^```$/{//!p}' README.md | diff contrib/examples/message.c - >&2");
}
END_TEST

START_TEST(the_kv_cache_is_handed_over_and_no_byte_is_read_after_an_abort)
{
    setenv("MCAX_BTL_SMCUDA_USE_CMA", _i == PATH_COPY ? "false" : "true", 1);
    setenv("MCAX_BTL", _i == PATH_TCP ? "tcp" : "smcuda", 1);
    setenv("EXPECTED", _i == PATH_TCP ? "tcp:messages" : "smcuda:mapped", 1);
    expect_output("kv_handover | sed \"s/by $EXPECTED;/by that path;/\"",
                  "request 1: pulled 16 pages from each of 16 layers by that path; every byte is right\n"
                  "request 2: aborted by the owner; no byte of the reused pages was read\n"
                  "request 3: pulled 16 pages from each of 16 layers by that path; every byte is right\n",
                  "");
}
END_TEST

START_TEST(the_halo_exchange_gives_the_result_of_one_process)
{
    expect_output("halo | grep -c 'is right after 100 steps by smcuda:mapped'", "6\n", "");
}
END_TEST

/* Its address goes to the file "address". */
static void start_rpc_server(struct job *server, long deadline_ms)
{
    set_number("DEADLINE", deadline_ms);
    start_job(server, "exec rpc_server $DEADLINE > address");
    retry_until_success("read -r < address");
}

static void stop(const struct job *job)
{
    kill(job->pid, SIGSTOP);
    ck_assert_int_eq(waitpid(job->pid, NULL, WUNTRACED), job->pid);
}

START_TEST(the_rpc_server_answers_more_calls_than_it_has_slots)
{
    struct job owner, server;
    use_path(_i);
    start_server(&owner, "seq 30000 > in && exec mcax $MCA serve --keep in > key");
    start_rpc_server(&server, 600 * 1000);
    expect_success("cat address $(printf 'key %.0s' {1..200}) | rpc_client | sort -V > replies && "
                   "printf 'call %d: 30000 lines\\n' {1..200} | diff - replies >&2");
    expect_success("(cat address; echo nonsense) | rpc_client | grep '^call 1: .*key'");
    kill(server.pid, SIGTERM);
    expect_end(&server, 0, "");
}
END_TEST

START_TEST(a_call_that_hangs_holds_up_no_other)
{
    struct job hung_owner, owner, server, client;
    start_server(&hung_owner, "seq 5 > in && exec mcax serve --keep in > key");
    stop(&hung_owner);
    expect_success("mv key hung");
    start_server(&owner, "seq 7 > other && exec mcax serve --keep other > key");
    start_rpc_server(&server, 600 * 1000);
    start_job(&client, "cat address hung key | rpc_client > replies");
    retry_until_success("grep 'call 2' replies");
    kill(hung_owner.pid, SIGCONT);
    expect_end(&client, 0, "");
    expect_output("cat replies", "call 2: 7 lines\ncall 1: 5 lines\n", "");
}
END_TEST

/* There are more calls than slots, so the last are answered only if the aborts have freed the first. */
START_TEST(calls_that_hang_are_aborted_at_their_deadline)
{
    struct job owner, server;
    start_server(&owner, "seq 5 > in && exec mcax serve --keep in > key");
    stop(&owner);
    start_rpc_server(&server, 100);
    expect_output("cat address $(printf 'key %.0s' {1..100}) | rpc_client | grep -c ': the deadline has passed$'",
                  "100\n", "");
}
END_TEST

/* The replies are more than eager_budget holds, so the client has to take them while it is still calling. */
START_TEST(every_call_of_a_long_run_is_answered)
{
    struct job server;
    start_rpc_server(&server, 10 * 1000);
    expect_output("(cat address; seq 5000) | MCAX_EAGER_BUDGET=64k rpc_client | wc -l", "5000\n", "");
}
END_TEST

void add_example_tests(Suite *suite)
{
    TCase *tests = add_case(suite, "examples");
    tcase_add_test(tests, the_message_arrives);
    tcase_add_test(tests, the_message_example_reports_a_bad_address);
    tcase_add_test(tests, the_message_example_fits_in_30_lines);
    tcase_add_test(tests, the_readme_shows_the_message_example_as_it_is);
    tcase_add_loop_test(tests, the_kv_cache_is_handed_over_and_no_byte_is_read_after_an_abort, 0, PATHS);
    tcase_add_test(tests, the_halo_exchange_gives_the_result_of_one_process);
    tcase_add_loop_test(tests, the_rpc_server_answers_more_calls_than_it_has_slots, 0, PATHS);
    tcase_add_test(tests, every_call_of_a_long_run_is_answered);
    tcase_add_test(tests, a_call_that_hangs_holds_up_no_other);
    tcase_add_test(tests, calls_that_hang_are_aborted_at_their_deadline);
}
