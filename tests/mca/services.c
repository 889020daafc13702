/* Tests of the services that the MCA gives to components: error messages, the log and counters. */
#include "suite.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

START_TEST(failure_can_quote_the_last_one_and_keeps_errno)
{
    errno = EXDEV;
    mcax_status_t status = mcax_fail(MCAX_DENIED, "inner %d", 1);
    mcax_fail(MCAX_BUSY, "outer: %s", mcax_last_error());
    int error = errno;
    ck_assert_int_eq(status, MCAX_DENIED);
    ck_assert_int_eq(error, EXDEV);
    ck_assert_str_eq(mcax_last_error(), "outer: inner 1");
}
END_TEST

static const struct {
    int error;
    mcax_status_t status;
} errors[] = {{ENOMEM, MCAX_NO_RESOURCE}, {EMFILE, MCAX_NO_RESOURCE}, {ENFILE, MCAX_NO_RESOURCE}, {EPERM, MCAX_SYSTEM}};

START_TEST(errno_gives_the_status_and_the_cause)
{
    errno = errors[_i].error;
    mcax_status_t status = mcax_fail_errno("cannot %s", "go");
    int error = errno;
    ck_assert_int_eq(status, errors[_i].status);
    ck_assert_int_eq(error, errors[_i].error);
    assert_has(mcax_last_error(), format("cannot go: %s", strerror(error)));
}
END_TEST

START_TEST(overlong_error_is_truncated_visibly)
{
    mcax_fail(MCAX_INVALID, "%s", repeat(_i == 0 ? "x" : "\n", 10000));
    size_t length = strlen(mcax_last_error());
    ck_assert(length > 4000 && length < 4096);
    ck_assert_str_eq(mcax_last_error() + length - 3, "...");
}
END_TEST

static pthread_key_t late_key;

static void fail_while_exiting(void *seen)
{
    mcax_fail(MCAX_BUSY, "while exiting");
    *(bool *)seen = strcmp(mcax_last_error(), "while exiting") == 0;
}

static void *fail_in_thread(void *seen)
{
    if (*mcax_last_error() == '\0')
        pthread_setspecific(late_key, seen);
    mcax_fail(MCAX_BUSY, "the other thread's");
    return NULL;
}

START_TEST(each_thread_has_its_own_error_even_while_it_exits)
{
    bool seen = false;
    pthread_t thread;
    mcax_fail(MCAX_BUSY, "mine");
    ck_assert(pthread_key_create(&late_key, fail_while_exiting) == 0 &&
              pthread_create(&thread, NULL, fail_in_thread, &seen) == 0 && pthread_join(thread, NULL) == 0);
    ck_assert(seen);
    ck_assert_str_eq(mcax_last_error(), "mine");
}
END_TEST

START_TEST(every_status_has_a_name)
{
    const char *names = "";
    for (int status = 1; status >= MCAX_SYSTEM - 1; status--)
        names = format("%s%s,", names, mcax_status_name(status));
    ck_assert_str_eq(names, "an unknown status,MCAX_OK,MCAX_TIMEOUT,MCAX_INVALID,MCAX_NO_RESOURCE,MCAX_UNREACHABLE,"
                            "MCAX_PEER_LOST,MCAX_REVOKED,MCAX_DENIED,MCAX_TRUNCATED,MCAX_CANCELLED,MCAX_BUSY,"
                            "MCAX_UNSUPPORTED,MCAX_SYSTEM,an unknown status,");
}
END_TEST

START_TEST(verbose_sets_what_is_logged)
{
    must_open(LIST(format("verbose=%d", _i)));
    for (int level = MCAX_LOG_WARNING; level <= MCAX_LOG_TRACE; level++) {
        mcax_log(alpha_instance, level, "a line");
        ck_assert_int_eq(occurrences(take_log(), "a line"), level <= _i);
        ck_assert_int_eq(mcax_log_enabled(alpha_instance, level), level <= _i);
    }
}
END_TEST

START_TEST(log_line_names_its_component_and_escapes_controls)
{
    must_open(NULL);
    mcax_log(alpha_instance, MCAX_LOG_WARNING, "%s", "caf\u00e9\n\033[2J\x7f\xc2\x9b%n");
    ck_assert_str_eq(strstr(take_log(), "mcax["),
                     format("mcax[%d] btl alpha: warning: caf\u00e9\\x0a\\x1b[2J\\x7f\\xc2\\x9b%%n\n", getpid()));
}
END_TEST

START_TEST(users_text_is_escaped_in_warnings_and_errors)
{
    setenv("MCAX_%n%s\033[2J", "1", 1);
    must_open(NULL);
    assert_has(take_log(), "MCAX_%n%s\\x1b[2J");
    assert_has(must_fail_to_open(MCAX_INVALID, LIST("verbose=%n\n%s")), "\"%n\\x0a%s\"");
}
END_TEST

START_TEST(log_to_a_closed_pipe_raises_no_signal_and_keeps_errno)
{
    must_open(NULL);
    int ends[2];
    ck_assert(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    signal(SIGPIPE, SIG_DFL);
    errno = EXDEV;
    mcax_log(alpha_instance, MCAX_LOG_WARNING, "nobody reads this");
    int error = errno;
    ck_assert_int_eq(error, EXDEV);
}
END_TEST

static uint64_t count_of(mcax_t *mcax, const char *name)
{
    uint64_t count = UINT64_MAX;
    ck_assert_int_eq(mcax_get_counter(mcax, name, &count), MCAX_OK);
    return count;
}

START_TEST(counters_are_read_by_name_and_belong_to_their_context)
{
    mcax_t *mcax = must_open(NULL);
    mcax_count(&mcax_counters(alpha_instance)[1], 5);
    mcax_count_locked(&mcax_counters(alpha_instance)[1], -2);
    ck_assert_uint_eq(count_of(mcax, "btl_alpha_apples"), 0);
    ck_assert_uint_eq(count_of(mcax, "BTL_alpha_pears"), 3);
    ck_assert_int_eq(mcax_get_counter(mcax, "pears", &(uint64_t){0}), MCAX_INVALID);
    assert_has(mcax_last_error(), "pears", "mcax info");
    ck_assert_uint_eq(count_of(must_open(NULL), "btl_alpha_pears"), 0);
}
END_TEST

void add_service_tests(Suite *suite)
{
    TCase *tests = sandbox_case(suite, "services");
    tcase_add_checked_fixture(tests, link_alpha, close_context);
    tcase_add_test(tests, failure_can_quote_the_last_one_and_keeps_errno);
    tcase_add_loop_test(tests, errno_gives_the_status_and_the_cause, 0, COUNT(errors));
    tcase_add_loop_test(tests, overlong_error_is_truncated_visibly, 0, 2);
    tcase_add_test(tests, each_thread_has_its_own_error_even_while_it_exits);
    tcase_add_test(tests, every_status_has_a_name);
    tcase_add_loop_test(tests, verbose_sets_what_is_logged, -1, MCAX_LOG_TRACE + 1);
    tcase_add_test(tests, log_line_names_its_component_and_escapes_controls);
    tcase_add_test(tests, users_text_is_escaped_in_warnings_and_errors);
    tcase_add_test(tests, log_to_a_closed_pipe_raises_no_signal_and_keeps_errno);
    tcase_add_test(tests, counters_are_read_by_name_and_belong_to_their_context);
}
