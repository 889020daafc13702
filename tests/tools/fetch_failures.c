/* A fetch that fails says why, leaves no partial OUTPUT, and harms no older one. */
#include "shell.h"
#include "tools/file_protocol.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <mcax.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static void expect_only_the_older_output(void)
{
    expect_output("ls -A folder; cat folder/out", "out\nolder\n", "");
}

static void make_older_output(void)
{
    expect_success("mkdir folder; echo older > folder/out");
}

START_TEST(a_missing_or_damaged_key_is_refused)
{
    static const char *const inputs[][2] = {
        {"< /dev/null", "no key on standard input"},
        {"<<< $' \\r'", "no key on standard input"},
        {"<&-", "cannot read the key"},
        {"< /dev/zero", "does not hold a key"},
        {"< <(yes '')", "does not hold a key"},
        {"<<< 'Welcome to host'", "does not hold a whole key"},
        {"< <(head -c -2 key)", "does not hold a whole key"},
        {"< <(sed -E 's/^(.{20})A/\\1B/; t; s/^(.{20})./\\1A/' key)", "does not hold a whole key"},
    };
    struct job server;
    make_older_output();
    start_server(&server, "seq 9 > in; exec mcax serve in > key");
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) {
        setenv("INPUT", inputs[i][0], 1);
        expect("eval \"mcax fetch folder/out $INPUT\"", 1, inputs[i][1]);
        expect_only_the_older_output();
    }
    ck_assert(is_running(&server));
}
END_TEST

START_TEST(an_output_that_cannot_be_written_is_refused_before_the_key_is_read)
{
    static const char *const outputs[][2] = {
        {"folder", "cannot write 'folder': Is a directory"},
        {"missing/out", "No such file"},
        {"missing/", "No such file"},
        {"", "No such file"},
        {"loop", "Too many levels of symbolic links"},
        {"locked/out", "Permission denied"},
        {"folder/out", "Permission denied"},
    };
    make_older_output();
    expect_success("chmod 444 folder/out; mkdir -m 555 locked; ln -s loop loop");
    obey_permissions();
    for (size_t i = 0; i < sizeof outputs / sizeof *outputs; i++) {
        setenv("OUTPUT", outputs[i][0], 1);
        expect_output("echo unread | { mcax fetch \"$OUTPUT\"; echo $?; cat; }", "1\nunread\n", outputs[i][1]);
    }
    expect_only_the_older_output();
}
END_TEST

START_TEST(an_output_with_no_room_is_refused)
{
    use_path(_i);
    make_older_output();
    expect_output("truncate -s 256M in; mcax $MCA serve in | (ulimit -f 131072; mcax $MCA fetch folder/out)" STATUSES,
                  "1 1\n", "'folder/out': File too large");
    expect_only_the_older_output();
}
END_TEST

START_TEST(a_server_that_is_killed_fails_the_fetch)
{
    struct job server;
    struct held_fetch fetch;
    use_path(_i);
    start_server(&server, "truncate -s 8M in; exec mcax $MCA serve in > key");
    hold_fetch(&fetch);
    kill(server.pid, SIGKILL);
    expect_end(&server, 128 + SIGKILL, "");
    drain_fetch(&fetch, SIZE_MAX);
    expect_end(&fetch.job, 1, "cannot get the file from 'mcax serve'");
}
END_TEST

/* ---- The test plays the server, so that it can hold a fetch that has written every byte ---- */

static char contents[3 << 20];

struct stage {
    mcax_t *mcax;
    mcax_peer_t peer;
    struct job fetch;
};

static void await_question(struct stage *stage)
{
    mcax_message_t message;
    ck_assert_int_eq(mcax_recv(stage->mcax, MCAX_ANY_PEER, TAG_ASK_STATE, &(char){0}, 0, &message, NULL), MCAX_OK);
    stage->peer = message.from;
}

static void answer(const struct stage *stage, bool changed)
{
    struct file_state state = {.size = sizeof contents, .permissions = 0644, .changed = changed};
    ck_assert_int_eq(mcax_send(stage->mcax, stage->peer, TAG_STATE, &state, sizeof state, NULL), MCAX_OK);
}

static void offer_contents(struct stage *stage, const char *script)
{
    mcax_region_t *region;
    ck_assert_int_eq(mcax_open(NULL, &stage->mcax), MCAX_OK);
    ck_assert_int_eq(mcax_register(stage->mcax, contents, sizeof contents, MCAX_READ, &region), MCAX_OK);
    setenv("KEY", mcax_region_key(region), 1);
    start(&stage->fetch, script);
}

static void hold_before_commit(struct stage *stage, const char *script)
{
    offer_contents(stage, script);
    await_question(stage);
    answer(stage, false);
    await_question(stage);
}

static void end_stage(struct stage *stage, int status, const char *complaint)
{
    expect_end(&stage->fetch, status, complaint);
    ck_assert_int_eq(mcax_close(stage->mcax, MCAX_FOREVER), MCAX_OK);
}

#define FETCH_OVER_OLDER "exec mcax $MCA fetch folder/out <<< $KEY"
#define FETCH_NEW "exec mcax $MCA fetch folder/new <<< $KEY"

static const int fatal_signals[] = {SIGINT, SIGTERM, SIGHUP, SIGKILL};

START_TEST(a_signal_leaves_nothing_behind)
{
    struct stage stage;
    use_path(_i);
    make_older_output();
    for (size_t i = 0; i < 2 * sizeof fatal_signals / sizeof *fatal_signals; i++) {
        hold_before_commit(&stage, i % 2 ? FETCH_NEW : FETCH_OVER_OLDER);
        expect_only_the_older_output();
        kill(stage.fetch.pid, fatal_signals[i / 2]);
        end_stage(&stage, 128 + fatal_signals[i / 2], "");
        expect_only_the_older_output();
    }
}
END_TEST

START_TEST(bytes_that_the_server_does_not_vouch_for_are_discarded)
{
    struct stage stage;
    use_path(_i);
    make_older_output();

    hold_before_commit(&stage, FETCH_OVER_OLDER);
    answer(&stage, true);
    end_stage(&stage, 1, "the file changed");

    hold_before_commit(&stage, FETCH_NEW);
    ck_assert_int_eq(mcax_disconnect(stage.mcax, stage.peer), MCAX_OK);
    end_stage(&stage, 1, "cannot get the file from 'mcax serve'");
    expect_only_the_older_output();
}
END_TEST

START_TEST(another_programs_key_does_not_hang_the_fetch)
{
    struct stage stage;
    make_older_output();
    offer_contents(&stage, FETCH_OVER_OLDER);
    end_stage(&stage, 1, "is not 'mcax serve'");
    expect_only_the_older_output();
}
END_TEST

/* Makes the kernel answer O_TMPFILE as NFS does, for this test and its programs. */
static void refuse_unnamed_files(void)
{
    enum { LOW_WORD = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? 0 : 4 };
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2]) + LOW_WORD),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_TMPFILE & ~O_DIRECTORY, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {.len = sizeof filter / sizeof *filter, .filter = filter};
    ck_assert_int_eq(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ck_assert_int_eq(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

START_TEST(without_unnamed_files_a_hidden_one_is_used_and_removed)
{
    struct stage stage;
    make_older_output();
    refuse_unnamed_files();

    hold_before_commit(&stage, FETCH_OVER_OLDER);
    expect_success("test -s folder/.mcax-*");
    kill(stage.fetch.pid, SIGINT);
    end_stage(&stage, 128 + SIGINT, "");
    expect("mcax fetch folder/out", 1, "no key");
    expect_only_the_older_output();

    expect_output("seq 9 > in; mcax serve in | mcax fetch folder/out && cmp in folder/out && ls -A folder", "out\n",
                  "");
}
END_TEST

void add_fetch_failure_tests(Suite *suite)
{
    TCase *tests = add_case(suite, "fetch_failures");
    tcase_add_test(tests, a_missing_or_damaged_key_is_refused);
    tcase_add_test(tests, an_output_that_cannot_be_written_is_refused_before_the_key_is_read);
    tcase_add_loop_test(tests, an_output_with_no_room_is_refused, 0, PATHS);
    tcase_add_loop_test(tests, a_server_that_is_killed_fails_the_fetch, 0, PATHS);
    tcase_add_loop_test(tests, a_signal_leaves_nothing_behind, 0, PATHS);
    tcase_add_loop_test(tests, bytes_that_the_server_does_not_vouch_for_are_discarded, 0, PATHS);
    tcase_add_test(tests, another_programs_key_does_not_hang_the_fetch);
    tcase_add_test(tests, without_unnamed_files_a_hidden_one_is_used_and_removed);
}
