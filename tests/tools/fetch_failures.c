/* Tests that a failed `mcax fetch` says why, leaves no partial OUTPUT, and leaves an existing OUTPUT unchanged. */
#include "shell.h"
#include "tools/file_protocol.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <mcax.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static void expect_only_the_existing_output(void)
{
    expect_output("ls -A folder; cat folder/out", "out\nolder\n", "");
}

static void make_existing_output(void)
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
    make_existing_output();
    start_server(&server, "seq 9 > in; exec mcax serve in > key");
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) {
        setenv("INPUT", inputs[i][0], 1);
        ck_assert(!strstr(expect("eval \"mcax fetch folder/out $INPUT\"", 1, inputs[i][1])->err, "mcax_region_key"));
        expect_only_the_existing_output();
    }
    ck_assert(is_running(&server));
}
END_TEST

START_TEST(a_key_among_the_arguments_is_refused_and_never_shown)
{
    static const char *const scripts[] = {"mcax fetch $(< key) out", "mcax fetch out $(< key)", "mcax fetch $(< key)",
                                          "mcax fetch --key=$(< key) out"};
    struct job server;
    start_server(&server, "seq 9 > in; exec mcax serve in > key");
    expect("mcax fetch key out", 2, "write 'mcax fetch out < key'");
    for (size_t i = 0; i < sizeof scripts / sizeof *scripts; i++)
        ck_assert(!strstr(expect(scripts[i], 2, "write 'mcax fetch OUTPUT < key'")->err, "mcax-k-"));
    expect_output("ls -A", "in\nkey\n", "");
}
END_TEST

START_TEST(an_output_that_cannot_be_written_is_refused_before_the_key_is_read)
{
    static const char *const outputs[][2] = {
        {"folder", "cannot write 'folder': Is a directory"},
        {"folder", "such as 'folder/NAME'"},
        {"folder/", "such as 'folder/NAME'"},
        {"missing/out", "No such file"},
        {"missing/out/", "No such file"},
        {"", "No such file"},
        {"loop", "Too many levels of symbolic links"},
        {"locked/out", "Permission denied"},
        {"folder/out", "Permission denied"},
    };
    make_existing_output();
    expect_success("chmod 444 folder/out; mkdir -m 555 locked; ln -s loop loop");
    drop_permission_override();
    for (size_t i = 0; i < sizeof outputs / sizeof *outputs; i++) {
        setenv("OUTPUT", outputs[i][0], 1);
        expect_output("echo unread | { mcax fetch \"$OUTPUT\"; echo $?; cat; }", "1\nunread\n", outputs[i][1]);
    }
    expect_only_the_existing_output();
}
END_TEST

START_TEST(an_output_with_no_room_is_refused)
{
    use_path(_i);
    make_existing_output();
    expect_output("truncate -s 256M in; mcax $MCA serve in | (ulimit -f 131072; mcax $MCA fetch folder/out)" STATUSES,
                  "1 1\n", "'folder/out': File too large");
    expect_only_the_existing_output();
}
END_TEST

START_TEST(a_server_that_is_killed_fails_the_fetch)
{
    struct job server;
    struct blocked_fetch fetch;
    use_path(_i);
    start_server(&server, "truncate -s 8M in; exec mcax $MCA serve in > key");
    start_blocked_fetch(&fetch);
    kill(server.pid, SIGKILL);
    expect_end(&server, 128 + SIGKILL, "");
    drain_fetch(&fetch, SIZE_MAX);
    expect_end(&fetch.job, 1, "cannot get the file from 'mcax serve'");
}
END_TEST

/* ---- The test acts as the server, so that it can block a fetch between its last write and its commit ---- */

static char contents[3 << 20];

struct fake_server {
    mcax_t *mcax;
    mcax_peer_t peer;
    struct job fetch;
};

static void await_state_request(struct fake_server *fake_server)
{
    mcax_message_t message;
    ck_assert_int_eq(mcax_recv(fake_server->mcax, MCAX_ANY_PEER, TAG_ASK_STATE, &(char){0}, 0, &message, NULL),
                     MCAX_OK);
    fake_server->peer = message.from;
}

static void send_state(const struct fake_server *fake_server, bool changed)
{
    struct file_state state = {.size = sizeof contents, .permissions = 0644, .changed = changed};
    ck_assert_int_eq(mcax_send(fake_server->mcax, fake_server->peer, TAG_STATE, &state, sizeof state, NULL), MCAX_OK);
}

static void start_fetch_from_fake_server(struct fake_server *fake_server, const char *script)
{
    mcax_region_t *region;
    ck_assert_int_eq(mcax_open(NULL, &fake_server->mcax), MCAX_OK);
    ck_assert_int_eq(mcax_register(fake_server->mcax, contents, sizeof contents, MCAX_READ, &region), MCAX_OK);
    setenv("KEY", mcax_region_key(region), 1);
    start_job(&fake_server->fetch, script);
}

static void block_before_commit(struct fake_server *fake_server, const char *script)
{
    start_fetch_from_fake_server(fake_server, script);
    await_state_request(fake_server);
    send_state(fake_server, false);
    await_state_request(fake_server);
}

static void stop_fake_server(struct fake_server *fake_server, int status, const char *error_text)
{
    expect_end(&fake_server->fetch, status, error_text);
    ck_assert_int_eq(mcax_close(fake_server->mcax, MCAX_FOREVER), MCAX_OK);
}

#define FETCH_OVER_OLDER "exec mcax $MCA fetch folder/out <<< $KEY"
#define FETCH_NEW "exec mcax $MCA fetch folder/new <<< $KEY"

static const int fatal_signals[] = {SIGINT, SIGTERM, SIGHUP, SIGKILL};

START_TEST(a_signal_leaves_nothing_behind)
{
    struct fake_server fake_server;
    use_path(_i);
    make_existing_output();
    for (size_t i = 0; i < 2 * sizeof fatal_signals / sizeof *fatal_signals; i++) {
        block_before_commit(&fake_server, i % 2 ? FETCH_NEW : FETCH_OVER_OLDER);
        expect_only_the_existing_output();
        kill(fake_server.fetch.pid, fatal_signals[i / 2]);
        stop_fake_server(&fake_server, 128 + fatal_signals[i / 2], "");
        expect_only_the_existing_output();
    }
}
END_TEST

START_TEST(a_copy_that_the_server_does_not_confirm_is_discarded)
{
    struct fake_server fake_server;
    use_path(_i);
    make_existing_output();

    block_before_commit(&fake_server, FETCH_OVER_OLDER);
    send_state(&fake_server, true);
    stop_fake_server(&fake_server, 1, "the file changed");

    block_before_commit(&fake_server, FETCH_NEW);
    ck_assert_int_eq(mcax_disconnect(fake_server.mcax, fake_server.peer), MCAX_OK);
    stop_fake_server(&fake_server, 1, "cannot get the file from 'mcax serve'");
    expect_only_the_existing_output();
}
END_TEST

START_TEST(another_programs_key_does_not_hang_the_fetch)
{
    struct fake_server fake_server;
    make_existing_output();
    start_fetch_from_fake_server(&fake_server, FETCH_OVER_OLDER);
    stop_fake_server(&fake_server, 1, "is not 'mcax serve'");
    expect_only_the_existing_output();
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
    struct fake_server fake_server;
    make_existing_output();
    refuse_unnamed_files();

    block_before_commit(&fake_server, FETCH_OVER_OLDER);
    expect_success("test -s folder/.mcax-*");
    kill(fake_server.fetch.pid, SIGINT);
    stop_fake_server(&fake_server, 128 + SIGINT, "");
    expect("mcax fetch folder/out", 1, "no key");
    expect_only_the_existing_output();

    expect_output("seq 9 > in; mcax serve in | mcax fetch folder/out && cmp in folder/out && ls -A folder", "out\n",
                  "");
}
END_TEST

void add_fetch_failure_tests(Suite *suite)
{
    TCase *tests = add_case(suite, "fetch_failures");
    tcase_add_test(tests, a_missing_or_damaged_key_is_refused);
    tcase_add_test(tests, a_key_among_the_arguments_is_refused_and_never_shown);
    tcase_add_test(tests, an_output_that_cannot_be_written_is_refused_before_the_key_is_read);
    tcase_add_loop_test(tests, an_output_with_no_room_is_refused, 0, PATHS);
    tcase_add_loop_test(tests, a_server_that_is_killed_fails_the_fetch, 0, PATHS);
    tcase_add_loop_test(tests, a_signal_leaves_nothing_behind, 0, PATHS);
    tcase_add_loop_test(tests, a_copy_that_the_server_does_not_confirm_is_discarded, 0, PATHS);
    tcase_add_test(tests, another_programs_key_does_not_hang_the_fetch);
    tcase_add_test(tests, without_unnamed_files_a_hidden_one_is_used_and_removed);
}
