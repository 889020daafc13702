/* Tests of `mcax serve FOLDER | mcax fetch COPY`. lying_server.c has those that need a server under the test's control.
 */
#include "shell.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PIPELINE "mcax $MCA serve in | mcax $MCA fetch out"
#define MAKE_FOLDER "mkdir -p in/sub; seq 9 > in/small; head -c 5M /dev/urandom > in/sub/large; "

static bool is_full_run(void)
{
    const char *full = getenv("MCAX_TEST_FULL");
    return full && strcmp(full, "1") == 0;
}

/* Compares the contents, types, modes, numbers of hard links, and targets of links. */
static void expect_identical(void)
{
    expect_output("describe() { find $1 -printf '%P %y %m %n %l\\0' | sort -z; }; "
                  "diff -a <(describe in) <(describe out) && diff -r --no-dereference in out",
                  "", "");
}

static void expect_no_output(void)
{
    expect_output("find . -maxdepth 1 -name out -o -name '.mcax-*'", "", "");
}

START_TEST(every_kind_of_entry_arrives_identical)
{
    const char *path = use_path(_i);
    expect_success(
        "mkdir -p in/{empty,a/b/empty,locked/inner,private}; cd in; "
        "for size in 0 1 70000 1048575 1048576 1048577 17825799; do "
        "  head -c $size /dev/urandom > a/$size; "
        "done; "
        "seq 9 | tee script locked/inner/file private/file $'\\e[2J %n\\n\\xff' ./-rf ... '..a' "
        "  $(printf %0255d 0) > /dev/null; "
        "ln script a/b/hard; ln a/1048577 hard; "
        "ln -s a/b near; ln -s ../../script a/b/up; ln -s .. a/top; ln -s nowhere dangling; ln -s self self; "
        "chmod 750 script; chmod 400 a/1 a/17825799; chmod 700 private; chmod 555 locked/inner locked .");
    drop_permission_override();
    expect_text(expect(PIPELINE, 0, "'out': 17 files, 20.1 MiB by ")->err, path);
    expect_identical();
    expect_output("chmod -R u+w in out; ls -A", "in\nout\n", "");
}
END_TEST

START_TEST(permissions_do_not_depend_on_the_umask)
{
    expect_success(MAKE_FOLDER "chmod 777 in in/small; chmod 577 in/sub; chmod 466 in/sub/large");
    drop_permission_override();
    expect_success("mcax serve in | (umask 277; mcax fetch out)");
    expect_identical();
    expect_success("chmod -R u+w in out");
}
END_TEST

START_TEST(a_terminal_gets_one_bar_for_the_whole_folder)
{
    const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    ck_assert(terminal >= 0 && grantpt(terminal) == 0 && unlockpt(terminal) == 0);
    setenv("TERMINAL", ptsname(terminal), 1);
    expect_success("mkdir -p in/sub; truncate -s 2M in/a in/sub/b; truncate -s 512K in/c in/sub/d; " PIPELINE
                   " 2> $TERMINAL");

    static char shown[65536];
    for (ssize_t length = 0, more; (more = read(terminal, shown + length, sizeof shown - 1 - (size_t)length)) > 0;)
        length += more;
    setenv("SHOWN", shown, 1);
    /* Each drawing replaces the last on the same line, and the bar is erased only once, for the closing message. */
    expect_success("bar=$'\\r''\\[[#-]+] +[0-9]+% of 5 MiB +[0-9.]+ [A-Za-z]+/s'$'\\e''\\[K'; "
                   "end=$'\\r\\e'\"\\[Kmcax fetch: 'out': 4 files, 5 MiB by \"; "
                   "[[ $SHOWN =~ ^($bar)+$end ]] || { cat -v <<< $SHOWN >&2; false; }");
}
END_TEST

START_TEST(an_empty_folder_arrives_under_the_name_that_the_fetch_chose)
{
    expect("mkdir in; mcax serve in/ | mcax fetch out/", 0, "0 files, 0 B");
    expect_identical();
    expect_output("seq 9 > file; mcax serve file | mcax fetch new/" STATUSES "; ls -A", "1 1\nfile\nin\nout\n",
                  "a file is being served, but 'new/' names a folder");
}
END_TEST

static long counter(const char *file, const char *name)
{
    setenv("FILE", file, 1);
    setenv("NAME", name, 1);
    return strtol(expect_success("grep -Po \"^$NAME \\K.*\" $FILE")->out, NULL, 10);
}

/* Copies the folder $IN, and checks by the library's counters that nine tenths of its bytes took the given path. */
static void copy_with_counters(int path)
{
    use_path(path);
    expect_success(
        "ulimit -n 64; COUNTERS=served mcax_lossy $MCA serve $IN | COUNTERS=fetched mcax_lossy $MCA fetch out");
    const long most = strtol(expect_success("du -sbL $IN")->out, NULL, 10) / 10 * 9;

    /* Eager messages, such as a short last run, are not counted. */
    ck_assert_int_gt(counter("fetched", "packet_bytes") + counter("fetched", "zero_copy_bytes"), most);
    expect_success(path == PATH_TCP
                       ? "grep '^btl_tcp_packets [1-9]' served && ! grep '^btl_smcuda.* [1-9]' served fetched"
                       : "grep '^btl_smcuda' served && ! grep '^btl_tcp_packets [1-9]' served fetched");
}

START_TEST(many_small_files_need_no_message_or_descriptor_each)
{
    static char bytes[8192];
    const int count = is_full_run() ? 10000 : 1000;
    expect_success("mkdir -p in/{0..6}");
    for (int i = 0; i < count; i++) {
        char name[32];
        snprintf(name, sizeof name, "in/%d/%d", i % 7, i);
        memset(bytes, i, sizeof bytes);
        FILE *file = fopen(name, "w");
        ck_assert_ptr_nonnull(file);
        fputs(name, file);
        fwrite(bytes, 1, (size_t)i * 997 % sizeof bytes, file);
        ck_assert_int_eq(fclose(file), 0);
    }
    setenv("IN", "in", 1);
    copy_with_counters(_i);
    expect_identical();
    ck_assert_int_lt(counter("served", "offered_messages"), count / 32);
    ck_assert_int_eq(counter("served", "regions"), 1);
}
END_TEST

static void expect_usable_snapshot(int path)
{
    copy_with_counters(path);
    expect_output("diff -r $IN out && find out -type l && rm -r out", "", "");
}

START_TEST(a_hugging_face_snapshot_arrives_as_files)
{
    setenv("IN", "hub/models--a--b/snapshots/1234", 1);
    expect_success("mkdir -p $IN/onnx hub/models--a--b/blobs hub/blobs/ab; seq 9 > hub/token; "
                   "head -c 3M /dev/urandom > hub/blobs/ab/abcd; cd hub/models--a--b; "
                   "seq 99 > blobs/1; ln -s ../../blobs/ab/abcd blobs/2; cd snapshots/1234; "
                   "ln -s ../../blobs/1 config.json; ln -s ../../blobs/2 model.safetensors; "
                   "ln -s ../../../blobs/1 onnx/config.json");
    expect_usable_snapshot(_i);
    if (_i != PATH_DEFAULT)
        return;
    expect("mcax serve $IN/onnx | mcax fetch part && cmp $IN/config.json part/config.json", 0,
           "is in a Hugging Face cache; its links to the cache's blobs, 1 in all, are served as files");
    expect("ln -s ../../../token $IN/stolen; mcax serve $IN", 1, "1234/stolen' leads outside the folder");
    expect("rm $IN/stolen hub/blobs/ab/abcd; mcax serve $IN", 1, "1234/model.safetensors' to '../../blobs/2'");
}
END_TEST

START_TEST(a_real_model_arrives_identical)
{
    expect_success("python3 -m venv venv && venv/bin/pip install --quiet huggingface_hub && "
                   "venv/bin/hf download --cache-dir hub distilbert/distilgpt2 "
                   "  --include '*.json' --include '*.safetensors' --include merges.txt");
    setenv("IN", "hub/models--distilbert--distilgpt2/snapshots/*", 1);
    expect_success("test -L $IN/model.safetensors");
    for (int path = 0; path < PATHS; path++)
        expect_usable_snapshot(path);
}
END_TEST

#define LIST_OUT "; find out -mindepth 1 -printf '%P %y %l\\n' | sort; rm -r out"

START_TEST(a_link_that_leads_outside_is_served_only_on_request)
{
    expect_success(
        "mkdir -p in other/sub; seq 9 | tee in/file secret other/file; ln -s ../secret in/a; "
        "ln -s $PWD/other in/b; ln -s ../file other/sub/near; ln -s ../secret other/far; ln -s /none/x in/c");
    expect_output(PIPELINE STATUSES, "1 1\n", "the link 'in/a' leads outside the folder, to '../secret'");
    expect_no_output();
    expect_output("mcax serve --outside-links skip in | mcax fetch out" LIST_OUT, "file f \n",
                  "leaving out 'in/b', which is a link that leads outside the folder");
    expect_output("mcax serve --outside-links follow in | mcax fetch out && cmp secret out/b/far" LIST_OUT,
                  "a f \nb d \nb/far f \nb/file f \nb/sub d \nb/sub/near l ../file\nfile f \n",
                  "the links that lead outside 'in', 3 in all, are served");
    expect("ln -s .. in/up; mcax serve --outside-links follow in", 1, "'in/up/in' leads back to a folder");
    expect("mcax serve --outside-links keep in", 2, "takes 'follow' or 'skip'");
    expect_output(
        "mkdir in/sub; for name in 1 2 3 4; do ln -s ../../secret in/sub/$name; done; "
        "mcax serve in 2> said; echo $?; grep -o \"link 'in/[^']*\\|and .* in all\" said",
        "1\nlink 'in/a\nlink 'in/b\nlink 'in/c\nlink 'in/up\nlink 'in/sub/1\nand 3 more, 8 such links in all\n", "");
}
END_TEST

START_TEST(a_link_that_returns_to_the_folder_is_made_relative)
{
    expect_output("mkdir -p in/a/b in/ab; seq 9 > in/a/file; ln -s $PWD/in/a/file in/a/b/absolute; "
                  "ln -s ../in/a in/around; ln -s b/../file in/a/back; ln -s $PWD/in in/ab/top; "
                  "ln -s $PWD/in/a/file in/ab/near; " PIPELINE LIST_OUT,
                  "a d \na/b d \na/b/absolute l ../file\na/back l file\na/file f \n"
                  "ab d \nab/near l ../a/file\nab/top l ../.\naround l a\n",
                  "");
}
END_TEST

START_TEST(what_has_no_contents_is_left_out_with_a_warning)
{
    const struct job *job =
        expect_output("mkdir in; mkfifo in/$'\\e[2J' in/{1..11}; touch in/file; " PIPELINE LIST_OUT, "file f \n",
                      "leaving out 'in/\\x1b[2J', which is a socket, a FIFO or a device");
    expect_text(job->err, "leaving out 2 more, 12 in all");
}
END_TEST

START_TEST(what_cannot_be_read_is_refused_before_a_key_is_printed)
{
    expect_success(MAKE_FOLDER);
    drop_permission_override();
    expect_output("chmod 200 in/sub/large; ! mcax serve in", "", "cannot read 'in/sub/large': Permission denied");
    expect_output("chmod 300 in/sub; ! mcax serve in && chmod 700 in/sub", "",
                  "cannot list 'in/sub': Permission denied");
}
END_TEST

START_TEST(a_path_may_be_as_long_as_the_kernel_allows)
{
    /* 99 folders of 40 bytes and a slash each leave 36 bytes for the name. */
    setenv("DEEP", expect_success("printf '%040d/' {1..99}")->out, 1);
    expect_success("mkdir in; cd in; mkdir -p $DEEP; seq 9 > $DEEP$(printf %036d 0)");
    expect_success("ulimit -n 64; " PIPELINE " && cd out && seq 9 | cmp - $DEEP$(printf %036d 0)");
    expect("(cd in/$DEEP && touch $(printf %037d 0)); mcax serve in", 1, "has a path of more than 4095 bytes");
    expect_success("rm -r in out");
}
END_TEST

START_TEST(several_fetches_at_once_may_write_into_the_served_folder)
{
    struct job server;
    use_path(_i);
    start_server(&server, MAKE_FOLDER "cp -r in original; mkdir in/.mcax-0123456789abcdef; ln -s in/key key; "
                                      "exec mcax $MCA serve --keep in > in/key");
    expect_success("seq 3 | xargs -P3 -I@ sh -c 'mcax $MCA fetch in/out@ < key && diff -r original in/out@'");
    kill(server.pid, SIGTERM);
    expect_end(&server, 0, "leaving out 'in/key', which is this command's own output");
}
END_TEST

START_TEST(nothing_that_exists_is_replaced)
{
    struct job server;
    start_server(&server, MAKE_FOLDER "mkdir at at/empty at/full; echo older | tee at/file > at/full/file; "
                                      "exec mcax serve in > key");
    expect("mcax fetch at/empty < key", 1, "a folder is never replaced or added to");
    expect("mcax fetch at/full < key", 1, "a folder is never replaced or added to");
    expect("mcax fetch at/file < key", 1, "the file 'at/file' is in its way");
    expect_output("! mcax fetch - < key", "", "cannot be written to a device or a pipe");
    expect_output("find at | sort; cat at/file at/full/file",
                  "at\nat/empty\nat/file\nat/full\nat/full/file\nolder\nolder\n", "");
    expect_success("mcax fetch out < key");
    expect_end(&server, 0, "");
}
END_TEST

static const char *const changes[][2] = {
    {"echo 0 | dd of=in/small conv=notrunc status=none", "small' changed"},
    {"rm in/small", "small' changed"},
    {"cp -p in/small secret; ln -sf ../secret in/small", "small' changed"},
    {"rm in/small; mkfifo in/small", "small' changed"},
    {"echo 0 | dd of=in/sub/large conv=notrunc status=none", "changed"},
};

START_TEST(a_file_that_changes_after_the_listing_fails_both_sides)
{
    struct job server;
    use_path(_i % PATHS);
    start_server(&server, MAKE_FOLDER "touch -d yesterday in/small in/sub/large; exec mcax $MCA serve in > key");
    expect_success(changes[_i][0]);
    expect("mcax $MCA fetch out < key", 1, changes[_i][1]);
    expect_end(&server, 1, changes[_i][1]);
    expect_no_output();
}
END_TEST

START_TEST(a_mapped_file_that_shrinks_during_a_fetch_fails_both_sides)
{
    struct job server;
    use_path(_i);
    start_server(&server, MAKE_FOLDER "exec mcax $MCA serve in > key");
    expect("SHRINK=in/sub/large mcax_lossy $MCA fetch out < key", 1, "the file 'sub/large' changed");
    expect_end(&server, 1, "'in/sub/large' changed");
    expect_no_output();
}
END_TEST

START_TEST(a_full_disk_leaves_nothing_behind)
{
    /* A large file is refused when it is preallocated, and small ones when they are written. */
    expect_success(_i ? MAKE_FOLDER : "mkdir -p in/sub; head -c 5M /dev/zero | split -b 100K - in/sub/");
    expect_output("mkdir disk; mcax serve in | unshare --mount --map-root-user sh -c "
                  "'mount -t tmpfs -o size=2m none disk && ! mcax fetch disk/out && ls -A disk'" STATUSES,
                  "1 0\n", "No space left on device");
}
END_TEST

/* Makes a system call fail, for this test and its programs, whenever the low word of one argument has this value. */
static void refuse_call(int number, size_t argument, uint32_t value, int error)
{
    enum { LOW_WORD = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? 0 : 4 };
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (uint32_t)number, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (uint32_t)(offsetof(struct seccomp_data, args) + 8 * argument + LOW_WORD)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (uint32_t)error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {.len = sizeof filter / sizeof *filter, .filter = filter};
    ck_assert_int_eq(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ck_assert_int_eq(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

START_TEST(a_network_file_system_needs_no_mapping_preallocation_or_exclusive_rename)
{
    expect_success(MAKE_FOLDER "head -c 3000001 /dev/urandom > in/sub/cannot-be-mapped");
    refuse_call(SYS_mmap, 1, 3000001, ENODEV);
    refuse_call(SYS_fallocate, 1, 0, EOPNOTSUPP);
    refuse_call(SYS_renameat2, 4, RENAME_NOREPLACE, EINVAL);
    expect_success("COUNTERS=served mcax_lossy serve in | mcax fetch out");
    expect_identical();
    ck_assert_int_eq(counter("served", "offered_messages"), 3);
}
END_TEST

START_TEST(more_large_files_than_the_server_maps_arrive_identical)
{
    expect_success("mkdir in; cd in; for i in {1..4200}; do echo $i > $i; done; truncate -s 1025K *");
    expect_success("ulimit -n 64; " PIPELINE);
    expect_identical();
    expect_success("rm -r in out");
}
END_TEST

void add_folder_tests(Suite *suite)
{
    TCase *tests = add_case(suite, "folders");
    tcase_add_loop_test(tests, every_kind_of_entry_arrives_identical, 0, PATHS);
    tcase_add_test(tests, permissions_do_not_depend_on_the_umask);
    tcase_add_test(tests, a_terminal_gets_one_bar_for_the_whole_folder);
    tcase_add_test(tests, an_empty_folder_arrives_under_the_name_that_the_fetch_chose);
    tcase_add_loop_test(tests, many_small_files_need_no_message_or_descriptor_each, 0, PATHS);
    tcase_add_loop_test(tests, a_hugging_face_snapshot_arrives_as_files, 0, PATHS);
    tcase_add_test(tests, a_link_that_leads_outside_is_served_only_on_request);
    tcase_add_test(tests, a_link_that_returns_to_the_folder_is_made_relative);
    tcase_add_test(tests, what_has_no_contents_is_left_out_with_a_warning);
    tcase_add_test(tests, what_cannot_be_read_is_refused_before_a_key_is_printed);
    tcase_add_test(tests, a_path_may_be_as_long_as_the_kernel_allows);
    tcase_add_loop_test(tests, several_fetches_at_once_may_write_into_the_served_folder, 0, PATHS);
    tcase_add_test(tests, nothing_that_exists_is_replaced);
    tcase_add_loop_test(tests, a_file_that_changes_after_the_listing_fails_both_sides, 0,
                        sizeof changes / sizeof *changes);
    tcase_add_loop_test(tests, a_mapped_file_that_shrinks_during_a_fetch_fails_both_sides, 0, PATHS);
    tcase_add_loop_test(tests, a_full_disk_leaves_nothing_behind, 0, 2);
    tcase_add_test(tests, a_network_file_system_needs_no_mapping_preallocation_or_exclusive_rename);

    if (is_full_run()) {
        TCase *huge = add_case(suite, "huge_folders");
        tcase_set_timeout(huge, 900);
        tcase_add_test(huge, a_real_model_arrives_identical);
        tcase_add_test(huge, more_large_files_than_the_server_maps_arrive_identical);
    }
}
