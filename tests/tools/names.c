/* Tests of `mcax serve --name` and `mcax fetch HOST:PORT/NAME`, and of a file that shrinks under a network btl. */
#include "shell.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MAKE_SECRET "head -c 32 /dev/urandom | base64 > secret; seq 100000 > in; "
#define SECRET " --mca secret_file secret "

#ifdef WITH_TCP
START_TEST(a_file_is_fetched_by_its_name)
{
    struct job server;
    start_server(&server, MAKE_SECRET "exec mcax serve" SECRET "--name 'v1/a b' in > key");
    expect_success("grep -x '127.0.0.1:[0-9]*/v1/a b' key");
    expect_success("sed 's/$/\\r/' secret > dos; mcax fetch --mca secret_file dos \"$(sed s/127.0.0.1/localhost/ "
                   "key)\" out <&- && cmp in out");
    expect_end(&server, 0, "");
    expect_success("mcax serve" SECRET "--name=a in | mcax fetch" SECRET "piped && cmp in piped");
}
END_TEST

START_TEST(a_fetch_leaves_the_port_to_the_server)
{
    struct job server;
    start_server(&server, MAKE_SECRET "exec mcax serve" SECRET "--name a in > key");
    expect_success("port=$(cut -d/ -f1 key | cut -d: -f2); MCAX_LINK_PORT=$port MCAX_LINK_ADVERTISE=node1:17000 "
                   "mcax fetch" SECRET "--mca link_port $port $(< key) out && cmp in out");
    expect_end(&server, 0, "");
}
END_TEST

START_TEST(a_denied_fetch_is_logged_by_the_server)
{
    struct job server;
    start_server(&server, MAKE_SECRET "exec mcax serve" SECRET "--mca verbose 1 --name a in > key");
    expect("seq 20 > other; mcax fetch --mca secret_file other $(< key) out", 1, "has another secret");
    expect_success("mcax fetch" SECRET "out < key");
    expect_end(&server, 0, "denied a look-up from 127.0.0.1: it has another secret");
}
END_TEST

START_TEST(serve_explains_a_port_that_is_of_no_use)
{
    expect("echo > in; unset MCAX_LINK_INTERFACES; unshare -rn bash -c 'ip link set lo up; "
           "mcax serve --mca link_port 7000 in | mcax fetch out'",
           0, "only this machine can fetch");
    expect("unshare -rn bash -c 'ip link set lo up; setpriv --bounding-set -net_bind_service "
           "mcax serve --mca link_port 80 in'",
           1, "a port below 1024 needs root");
}
END_TEST

START_TEST(serve_prints_what_link_advertise_says)
{
    expect_success(MAKE_SECRET);
    expect_success("read -r line < <(exec mcax serve" SECRET "--mca link_advertise fd00::1 --name a in); kill $!; "
                   "[[ $line == '[fd00::1]:'[1-9]*/a ]]");
    expect_success("read -r line < <(exec mcax serve" SECRET "--mca link_advertise Files.example --name a in); "
                   "kill $!; [[ $line == files.example:[1-9]*/a ]]");
}
END_TEST

START_TEST(a_fetch_by_name_that_fails_says_why)
{
    struct job server;
    start_server(&server, MAKE_SECRET "exec mcax serve" SECRET "--name a in > key");
    expect("seq 20 > other; mcax fetch --mca secret_file other $(< key) out", 1, "has another secret");
    expect("mcax fetch $(< key) out", 1, "this side has none; set secret_file");
    expect("mcax fetch out < key", 1, "on both sides, or pass on standard input the key that 'mcax serve' printed");
    expect("mcax fetch" SECRET "$(< key)b out", 1, "/ab: the owner has no region of that name");
    expect("mcax fetch" SECRET "$(cut -d/ -f1 key) out", 1, "/NAME");
    expect("mcax fetch --mca secret_file absent $(< key) out", 1, "cannot read secret_file, absent");
    expect("mcax fetch" SECRET "out $(< key)", 2, "HOST:PORT/NAME comes before OUTPUT");
    expect("mcax fetch" SECRET "$(< key)", 2, "name an OUTPUT after HOST:PORT/NAME");
    expect("mcax fetch" SECRET "node1/a out", 2, "the port is missing");
    expect("mcax serve --name a in", 1, "--mca secret_file FILE");
    expect("mcax serve" SECRET "--mca btl smcuda --name a in", 1, "set link_port");
    expect("mcax serve" SECRET "--name '' in", 1, "name is empty");
    expect_success("test ! -e out");
    ck_assert(is_running(&server));
    expect_success("mcax info --all" SECRET
                   "--mca verbose 100 &> said && grep secret_file said && ! grep -Ff secret said");
    expect_success("mcax fetch" SECRET "out < key");
    expect_end(&server, 0, "");
    expect("mcax fetch" SECRET "out < key", 1, "fetch: 'mcax serve' has probably exited, or has not started");
}
END_TEST
#endif

static const char *const network_btls[] = {
#ifdef WITH_TCP
    "--mca btl tcp",
#endif
#ifdef WITH_UCX
    "--mca btl ucx",
#endif
    "--mca btl smcuda",
};

/* A socket call that sends from past the file's end fails with EFAULT, which costs the connection. */
START_TEST(a_file_that_shrinks_is_reported_on_every_btl)
{
    struct job server;
    struct blocked_fetch fetch;
    setenv("MCA", network_btls[_i], 1);
    start_server(&server, "head -c 8M /dev/urandom > in; exec mcax $MCA serve in > key");
    start_blocked_fetch(&fetch);
    expect_success("truncate -s 100 in");
    drain_fetch(&fetch, SIZE_MAX);
    expect_end(&fetch.job, 1, "the file changed");
    expect_end(&server, 1, "'in' changed");
    const char *notice = strstr(server.err, "a fetch ended");
    ck_assert(!notice || !strstr(notice + 1, "a fetch ended"));
}
END_TEST

void add_name_tests(Suite *suite)
{
    TCase *tests = add_case(suite, "names");
#ifdef WITH_TCP
    tcase_add_test(tests, a_file_is_fetched_by_its_name);
    tcase_add_test(tests, a_fetch_leaves_the_port_to_the_server);
    tcase_add_test(tests, a_denied_fetch_is_logged_by_the_server);
    tcase_add_test(tests, serve_explains_a_port_that_is_of_no_use);
    tcase_add_test(tests, serve_prints_what_link_advertise_says);
    tcase_add_test(tests, a_fetch_by_name_that_fails_says_why);
#endif
    tcase_add_loop_test(tests, a_file_that_shrinks_is_reported_on_every_btl, 0,
                        sizeof network_btls / sizeof *network_btls);
}
