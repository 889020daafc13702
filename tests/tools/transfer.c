/* Tests of successful copies with `mcax serve | mcax fetch`: file sizes, forms of the key, and kinds of output. */
#include "shell.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define PIPELINE "mcax $MCA serve in | mcax $MCA fetch"

START_TEST(files_of_every_size_arrive_whole)
{
    static const long sizes[] = {0, 1, 4096, (1 << 20) - 1, 1 << 20, (1 << 20) + 1, (33 << 20) + 7};
    const char *path = use_path(_i);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        set_number("SIZE", sizes[i]);
        expect_output("head -c $SIZE /dev/urandom > in; " PIPELINE " out && cmp in out && ls -A && rm in out",
                      "in\nout\n", path);
    }
}
END_TEST

START_TEST(a_file_over_4_gib_arrives_whole)
{
    use_path(_i);
    expect_success("for at in 0 $((2**31 - 5)) $((2**32 - 5)) $((2**32 + 2**20 + 3)); do"
                   "  echo \"mark at $at\" | dd of=in bs=1 seek=$at conv=notrunc status=none; "
                   "done");
    expect(PIPELINE " out && cmp in out && rm in out", 0, "4.0 GiB");
}
END_TEST

START_TEST(neither_side_keeps_the_file_in_memory)
{
    struct job server;
    struct blocked_fetch fetch;
    use_path(_i);
    start_server(&server, "truncate -s 320M in; exec mcax $MCA serve in > key");
    start_blocked_fetch(&fetch);
    drain_fetch(&fetch, 256 << 20);

    set_number("SERVER", server.pid);
    set_number("FETCH", fetch.job.pid);
    retry_until_success(
        "awk '/^RssFile|^RssShmem/ { kib += $2 } END { exit !(kib > 0 && kib < 128 * 1024) }' /proc/$SERVER/status");
    expect_success("awk '/^VmHWM/ { kib = $2 } END { exit !(kib > 0 && kib < 128 * 1024) }' /proc/$FETCH/status");

    drain_fetch(&fetch, SIZE_MAX);
    expect_end(&fetch.job, 0, "320 MiB");
    expect_end(&server, 0, "");
}
END_TEST

START_TEST(white_space_and_a_byte_order_mark_around_a_key_are_ignored)
{
    static const char *const forms[] = {"%s\\r\\n", "%s", " \\t%s  \\n", "\\r\\n\\n%s\\nmore\\n",
                                        "\\xef\\xbb\\xbf%s\\r\\n"};
    struct job server;
    start_server(&server, "seq 1000 > in; exec mcax serve --keep in > key");
    for (size_t i = 0; i < sizeof forms / sizeof *forms; i++) {
        setenv("FORM", forms[i], 1);
        expect_success("printf \"$FORM\" \"$(cat key)\" | mcax fetch out && cmp in out && rm out");
    }
}
END_TEST

START_TEST(a_new_output_takes_the_files_mode_and_an_existing_one_keeps_its_own)
{
    expect_output("seq 9 > in; chmod 4777 in; " PIPELINE " out && stat -c %a out", "755\n", "");
    expect_output("seq 99 > out; chmod 640 out; " PIPELINE " out && cmp in out && stat -c %a out && ls -A",
                  "640\nin\nout\n", "");
}
END_TEST

START_TEST(a_symbolic_link_is_followed_and_kept)
{
    expect_success("seq 9 > in; mkdir a b; ln -s ../b/second a/first; ln -s file b/second");
    expect_success(PIPELINE " a/first && cmp in b/file && test -L a/first -a -L b/second");
    expect_success("seq 5 > in; " PIPELINE " a/first && cmp in b/file && test -L a/first -a -L b/second");
}
END_TEST

START_TEST(a_file_can_replace_itself)
{
    expect_success("seq 100000 > in; " PIPELINE " in && seq 100000 | cmp - in");
}
END_TEST

START_TEST(devices_and_pipes_are_written_in_place)
{
    use_path(_i);
    /* Root gets a null device of its own, so that a fault here cannot replace the machine's. */
    expect_success("seq 1000000 > in; { mknod null c 1 3 && echo > null; } || ln -sf /dev/null null");
    expect_success(PIPELINE " null && test -c null");
    expect_success(PIPELINE " - | cmp - in");
    expect_success("echo first > log; " PIPELINE " /proc/self/fd/1 >> log && cat <(echo first) in | cmp - log");
}
END_TEST

START_TEST(without_a_terminal_stderr_has_only_the_path_and_the_rate)
{
    expect_success("head -c 3M /dev/urandom > in; " PIPELINE " out 2> said");
    expect_output("grep -cvxE \"mcax fetch: 'out': 3 MiB by smcuda:[a-z]+ in [0-9.]+ s, [0-9.]+ [KMG]?i?B/s\" said; "
                  "wc -l < said",
                  "0\n1\n", "");
}
END_TEST

START_TEST(a_terminal_gets_a_bar_that_fits_and_is_then_erased)
{
    enum { COLUMNS = 50 };
    int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    ck_assert(terminal >= 0 && grantpt(terminal) == 0 && unlockpt(terminal) == 0);
    ck_assert_int_eq(ioctl(terminal, TIOCSWINSZ, &(struct winsize){.ws_row = 24, .ws_col = COLUMNS}), 0);
    setenv("TERMINAL", ptsname(terminal), 1);
    expect_success("head -c 3M /dev/urandom > in; " PIPELINE " out 2> $TERMINAL");

    char shown[4096] = "";
    for (ssize_t length = 0, more; (more = read(terminal, shown + length, sizeof shown - 1 - (size_t)length)) > 0;)
        length += more;
    expect_text(shown, "\r[---");
    expect_text(shown, "0% of 3 MiB");
    ck_assert_uint_lt(strcspn(shown + 1, "\033"), COLUMNS);
    expect_text(shown, "\r\033[Kmcax fetch: 'out': 3 MiB by ");
}
END_TEST

void add_transfer_tests(Suite *suite)
{
    TCase *tests = add_case(suite, "transfer");
    tcase_add_loop_test(tests, files_of_every_size_arrive_whole, 0, PATHS);
    tcase_add_loop_test(tests, neither_side_keeps_the_file_in_memory, 0, PATHS);
    tcase_add_test(tests, white_space_and_a_byte_order_mark_around_a_key_are_ignored);
    tcase_add_test(tests, a_new_output_takes_the_files_mode_and_an_existing_one_keeps_its_own);
    tcase_add_test(tests, a_symbolic_link_is_followed_and_kept);
    tcase_add_test(tests, a_file_can_replace_itself);
    tcase_add_loop_test(tests, devices_and_pipes_are_written_in_place, 0, PATHS);
    tcase_add_test(tests, without_a_terminal_stderr_has_only_the_path_and_the_rate);
    tcase_add_test(tests, a_terminal_gets_a_bar_that_fits_and_is_then_erased);

    const char *full = getenv("MCAX_TEST_FULL");
    if (full && strcmp(full, "1") == 0) {
        TCase *huge = add_case(suite, "huge");
        tcase_set_timeout(huge, 900);
        tcase_add_loop_test(huge, a_file_over_4_gib_arrives_whole, 0, PATHS);
    }
}
