/* Tests of `mcax bench`: its output, its check of the data, and how its second process starts and ends. */
#include "shell.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

START_TEST(every_group_is_measured_and_its_path_named)
{
    setenv("MALLOC_PATH", use_path(_i), 1);
    setenv("SHARED_PATH", _i == PATH_TCP ? "tcp:messages" : "smcuda:mapped", 1);
    setenv("BTL", _i == PATH_TCP ? "tcp" : "smcuda", 1);
    ck_assert_str_eq(expect_success("mcax $MCA bench --quick --tsv > rows")->err, "");
    expect_output(
        "grep -vE '^(signals|crowded|posted)' rows | cut -f 1,2 | uniq | tr '\\t\\n' ' ,'",
        "group operation,latency send,rate send,bandwidth send,bandwidth put,bandwidth get,pages getv,"
        "threads put,costs send,costs region,costs wake,costs socket,costs futex,scale regions,scale spans,scale tags,"
        "layers read,strides loop,strides read,strides start,strides loop,strides read,strides start,",
        "");
    expect_output("grep ^threads rows | cut -f 5 | xargs", "1 2 4 1 2 4\n", "");
    expect_output("cut -f 1 rows | uniq | tail -3", "signals\ncrowded\nposted\n", "");

    /* Prints the rows that are malformed, name the wrong path, or whose three figures disagree. */
    expect_output(
        "awk -F '\\t' 'function far(a, b) { return a < 0.9 * b || a > 1.1 * b }"
        "  { path = $2 == \"send\" ? ENVIRON[\"BTL\"] : ENVIRON[$3 == \"malloc\" ? \"MALLOC_PATH\" : \"SHARED_PATH\"] }"
        "  $1 ~ /costs|scale|crowded/ { path = $2 ~ /socket|futex/ ? \"kernel\" : ENVIRON[\"BTL\"] }"
        "  $2 == \"loop\" { path = \"memcpy\" }"
        "  NF != 14 || NR > 1 && (index($6, path) != 1 || far($7 * $8, 1e6) || far($8 * $4, $9))' rows",
        "", "");
}
END_TEST

START_TEST(only_the_named_groups_run_and_the_default_is_a_table)
{
    expect_success("mcax bench rate --quick latency > table");
    expect_output("tail -n +3 table | cut -d ' ' -f 1 | uniq", "group\nrate\nlatency\n", "");
    expect_success("grep -E '^latency +send +malloc +4 KiB +1 +smcuda +[0-9.]+ +[0-9]+ +[0-9.]+ .iB/s$' table");
}
END_TEST

START_TEST(each_crowded_case_is_compared_with_a_socket)
{
    cpu_set_t allowed;
    ck_assert_int_eq(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    expect_success("mcax bench --quick --tsv crowded | tail -n +2 > rows");
    expect_output("grep -c two_cores rows; true", CPU_COUNT(&allowed) > 1 ? "4\n" : "0\n", "");
    expect_output("grep -v two_cores rows | cut -f 2,4,10,12 | tr '\\t\\n' ' ,'",
                  "send 8 0 one_core,socket 8 0 one_core,send 1048576 0 one_core,socket 1048576 0 one_core,"
                  "send 8 4 fan_in,socket 8 4 fan_in,",
                  "");
    /* Prints the socket rows that disagree with the ratio in the row before. */
    expect_output(
        "awk -F '\\t' '$2 == \"send\" { expected = $7 / $13; next } $7 < 0.99 * expected || $7 > 1.01 * expected' rows",
        "", "");
}
END_TEST

START_TEST(each_posted_case_is_compared_with_the_blocking_call)
{
    expect_success("mcax bench --quick --tsv posted | tail -n +2 > rows");
    expect_output("cut -f 3 rows | uniq -c | xargs", "9 malloc 9 mcax_alloc\n", "");
    expect_output("grep mcax_alloc rows | cut -f 2,12 | tr '\\t\\n' ' ,'",
                  "send blocking,send wait,get blocking,get wait,get look_20ms,"
                  "get blocking,get look_100us,get look_20ms,get arm,",
                  "");
    /* Prints the rows whose ratio disagrees with their time. */
    expect_output(
        "awk -F '\\t' '$12 == \"blocking\" { base = $7; next } $7 < 0.99 * base * $13 || $7 > 1.01 * base * $13' rows",
        "", "");
}
END_TEST

START_TEST(layers_strides_and_signals_are_compared_with_their_baselines)
{
    expect_success("mcax bench --quick --tsv layers strides signals | tail -n +2 > rows");
    expect_output("grep mcax_alloc rows | cut -f 2,4,10,12 | tr '\\t\\n' ' ,'",
                  "read 1310720 0 pool,read 1310720 0 ranges,"
                  "read 1310720 0 pool_per_request,read 1310720 0 ranges_per_request,"
                  "loop 256 10240 -,read 256 10240 -,start 0 10240 -,"
                  "send 8 0 -,signal 8 0 -,send 4096 0 -,signal 4096 0 -,send 65536 0 -,signal 65536 0 -,",
                  "");
    /* Prints the rows whose ratio disagrees with their rate. */
    expect_output("awk -F '\\t' '$12 == \"pool\" || $2 ~ /loop|send|start/ { base = $8; next }"
                  "  base < 0.99 * $8 * $13 || base > 1.01 * $8 * $13' rows",
                  "", "");
}
END_TEST

START_TEST(a_group_for_host_memory_refuses_the_gpu)
{
    expect("mcax bench --gpu posted", 2, "the group 'posted' does not run with --gpu");
}
END_TEST

static const char *const lossy_groups[] = {"latency", "rate",    "bandwidth", "pages",   "threads",
                                           "layers",  "strides", "signals",   "crowded", "posted"};

START_TEST(wrong_data_fails_the_run_and_gets_no_row)
{
    setenv("GROUP", lossy_groups[_i], 1);
    if (strcmp(lossy_groups[_i], "signals") == 0)
        setenv("SPARE_MESSAGES", "1", 1);
    expect_output("mcax_lossy bench --quick --tsv $GROUP | wc -l" STATUSES, "1\n1 0\n", "wrong data in ");
}
END_TEST

START_TEST(a_bad_setting_is_reported_once)
{
    expect_output("mcax bench --mca btl_smcuda_eager_limit lots 2>&1 | grep -c lots" STATUSES, "1\n1 0\n", "");
}
END_TEST

START_TEST(one_core_is_enough)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ck_assert_int_eq(sched_setaffinity(0, sizeof one, &one), 0);
    expect_text(expect_success("mcax bench --quick rate threads crowded posted")->out, " alone\n");
}
END_TEST

/* Starts a long benchmark, and returns the pid of the second process once the first row is printed. */
static pid_t start_long_run(struct job *leader)
{
    start_job(leader, "exec mcax bench --mca peer_timeout 77s $(yes rate | head -100) > table");
    retry_until_success("grep -q ^rate table");
    set_number("LEADER", leader->pid);
    const struct job *search = expect_success("grep -slx \"PPid:.$LEADER\" /proc/[0-9]*/status | cut -d / -f 3; true");
    pid_t follower = (pid_t)strtol(search->out, NULL, 10);
    ck_assert_int_gt(follower, 0);
    return follower;
}

START_TEST(the_second_process_has_the_settings_and_a_core_of_its_own)
{
    struct job leader;
    pid_t follower = start_long_run(&leader);
    set_number("FOLLOWER", follower);
    expect_text(expect_success("xargs -0 < /proc/$FOLLOWER/cmdline")->out, "--mca peer_timeout 77s");

    cpu_set_t allowed, leaders, followers;
    ck_assert_int_eq(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    ck_assert_int_eq(sched_getaffinity(leader.pid, sizeof leaders, &leaders), 0);
    ck_assert_int_eq(sched_getaffinity(follower, sizeof followers, &followers), 0);
    ck_assert_int_eq(CPU_COUNT(&leaders), 1);
    ck_assert_int_eq(CPU_COUNT(&followers), 1);
    ck_assert_int_eq(CPU_EQUAL(&leaders, &followers), CPU_COUNT(&allowed) == 1);
}
END_TEST

START_TEST(the_second_process_dies_with_the_first)
{
    struct job leader;
    int status;
    ck_assert_int_eq(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    pid_t follower = start_long_run(&leader);

    /*
     * Stop the follower, so that only the parent-death signal can end it, and not its own detection of the lost peer.
     */
    kill(follower, SIGSTOP);
    kill(leader.pid, SIGKILL);
    expect_end(&leader, 128 + SIGKILL, "");
    ck_assert_int_eq(waitpid(follower, &status, 0), follower);
    ck_assert(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}
END_TEST

START_TEST(the_death_of_the_second_process_fails_the_run)
{
    struct job leader;
    kill(start_long_run(&leader), SIGKILL);
    expect_end(&leader, 1, "lost the connection to the second process");
}
END_TEST

/* Starts the group "crowded", and returns the pid of a helper that computes. */
static pid_t start_crowded_run(struct job *leader)
{
    start_job(leader, "exec mcax bench $(yes crowded | head -100) > table");
    set_number("LEADER", leader->pid);
    /* Stopping the leader keeps it from ending its helpers. Only those that compute then go on running. */
    retry_until_success("kill -CONT $LEADER; sleep 0.05; kill -STOP $LEADER;"
                        "until grep -q '^State:.T' /proc/$LEADER/status; do sleep 0.01; done;"
                        "for pid in $(grep -slx \"PPid:.$LEADER\" /proc/[0-9]*/status | cut -d / -f 3); do"
                        "  grep -qa -e --helper /proc/$pid/cmdline && sleep 0.05 &&"
                        "  grep -q '^State:.R' /proc/$pid/status && echo $pid;"
                        "done > computing; test -s computing");
    return (pid_t)strtol(expect_success("cat computing")->out, NULL, 10);
}

START_TEST(the_computing_processes_die_with_the_first)
{
    struct job leader;
    int status;
    ck_assert_int_eq(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    pid_t helper = start_crowded_run(&leader);
    kill(leader.pid, SIGKILL);
    expect_end(&leader, 128 + SIGKILL, "");
    ck_assert_int_eq(waitpid(helper, &status, 0), helper);
    ck_assert(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}
END_TEST

START_TEST(the_death_of_a_computing_process_fails_the_run)
{
    struct job leader;
    kill(start_crowded_run(&leader), SIGKILL);
    kill(leader.pid, SIGCONT);
    expect_end(&leader, 1, "has died");
}
END_TEST

void add_bench_tests(Suite *suite)
{
    TCase *tests = add_case(suite, "bench");
    tcase_add_loop_test(tests, every_group_is_measured_and_its_path_named, 0, PATHS);
    tcase_add_test(tests, only_the_named_groups_run_and_the_default_is_a_table);
    tcase_add_test(tests, each_crowded_case_is_compared_with_a_socket);
    tcase_add_test(tests, each_posted_case_is_compared_with_the_blocking_call);
    tcase_add_test(tests, layers_strides_and_signals_are_compared_with_their_baselines);
    tcase_add_test(tests, a_group_for_host_memory_refuses_the_gpu);
    tcase_add_loop_test(tests, wrong_data_fails_the_run_and_gets_no_row, 0, sizeof lossy_groups / sizeof *lossy_groups);
    tcase_add_test(tests, a_bad_setting_is_reported_once);
    tcase_add_test(tests, one_core_is_enough);
    tcase_add_test(tests, the_second_process_has_the_settings_and_a_core_of_its_own);
    tcase_add_test(tests, the_second_process_dies_with_the_first);
    tcase_add_test(tests, the_death_of_the_second_process_fails_the_run);
    tcase_add_test(tests, the_computing_processes_die_with_the_first);
    tcase_add_test(tests, the_death_of_a_computing_process_fails_the_run);
}
