/* Tests of which components a context selects, and of which btl two peers agree on. */
#include "suite.h"

#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static const struct {
    const char *list, *selected;
} lists[] = {
    {"", "alpha beta gamma "},
    {"beta", "beta "},
    {"gamma,alpha", "alpha gamma "},
    {" Gamma , ALPHA ,", "alpha gamma "},
    {"beta,beta", "beta "},
    {"self,beta", "beta "},
    {"self", ""},
    {"^alpha", "beta gamma "},
    {"^alpha,beta", "gamma "},
    {"^alpha,^beta", "gamma "},
    {" ^ alpha , ^ beta ", "gamma "},
    {"^absent", "alpha beta gamma "},
    {"^smcuda,tcp,UCX,sockets", "alpha beta gamma "},
    {"^uct,openib,ofi,usnic,ugni,portals4,sctp", "alpha beta gamma "},
    {"^", "alpha beta gamma "},
};

START_TEST(list_selects_and_nothing_else_is_loaded)
{
    setenv("MCAX_BTL", lists[_i].list, 1);
    mcax_t *mcax = must_open(NULL);
    ck_assert_str_eq(selected(mcax), lists[_i].selected);

    for (const char *const *name = LIST("alpha", "beta", "gamma"); *name; name++) {
        int is_selected = occurrences(lists[_i].selected, *name);
        ck_assert_int_eq(occurrences(read_file("events"), format("load mcax_btl_%s.so", *name)), is_selected);
        if (!is_selected)
            assert_has(component_named(mcax, *name)->unused_because, "excluded", "MCAX_BTL");
    }
    ck_assert_str_eq(take_log(), "");
}
END_TEST

static const struct {
    const char *setting, *warning;
} vain_exclusions[] = {
    {"btl=^alph", "\"alph\", which is not a component; the nearest is alpha\n"},
    {"btl=^tcp,^SMCDUA", "\"SMCDUA\", which is not a component; the nearest is smcuda\n"},
    {"btl=^tpc", "the nearest is tcp\n"},
    {"btl=^shm", "the nearest is smcuda\n"},
    {"btl=^rdma", "the nearest is ucx\n"},
    {"btl=^alpha beta", "put ',' between names\n"},
    {"btl=^self", "cannot be left out\n"},
    {"accelerator=^cdua", "the nearest is cuda\n"},
    {"launch=^pmx", "the nearest is pmix\n"},
};

START_TEST(misspelt_exclusion_leaves_out_nothing_and_warns)
{
    write_file(USER_FILE, vain_exclusions[_i].setting);
    ck_assert_str_eq(selected(must_open(NULL)), "alpha beta gamma ");
    const char *log = take_log();
    assert_has(log, "warning", "params.conf:1", vain_exclusions[_i].warning);
    ck_assert_int_eq(occurrences(log, "\n"), 1);
}
END_TEST

START_TEST(mixed_list_is_an_error)
{
    assert_has(must_fail_to_open(MCAX_INVALID, LIST("btl=alpha,^beta")), "btl", "alpha,^beta", "mcax_open", "mix",
               "allowed");
    ck_assert_str_eq(read_file("events"), "");
}
END_TEST

START_TEST(unknown_component_fails_with_the_choices_and_folders)
{
    assert_has(must_fail_to_open(MCAX_INVALID, LIST("btl=alpha,delta")), "\"delta\"", "no such component",
               "self, alpha, beta, gamma", in_sandbox("plugins"), "/mcax");
    assert_has(read_file("events"), "open alpha", "close alpha", "unload mcax_btl_alpha.so");
    assert_has(must_fail_to_open(MCAX_INVALID, LIST("launch=alpha")), "launch", "\"alpha\"", "no such component");
    assert_has(must_fail_to_open(MCAX_INVALID, LIST("btl=gama")), "no such component; the nearest is gamma;");
    assert_has(must_fail_to_open(MCAX_INVALID, LIST("btl=!gamma")), "write '^'");
    assert_has(must_fail_to_open(MCAX_INVALID, LIST("btl=alpha gamma")), "put ','");
}
END_TEST

START_TEST(components_come_by_priority_then_name)
{
    mcax_t *mcax = must_open(LIST("btl_alpha_priority=-1", "btl_gamma_priority=21"));
    ck_assert_str_eq(selected(mcax), "gamma beta alpha ");
    ck_assert_int_eq(component_named(mcax, "alpha")->priority, -1);
    ck_assert_str_eq(selected(must_open(LIST("btl_alpha_priority=20"))), "alpha beta gamma ");
}
END_TEST

START_TEST(query_sets_the_priority_unless_the_user_has)
{
    mcax_t *mcax = must_open(LIST("btl_gamma_query_priority=99"));
    ck_assert_str_eq(selected(mcax), "gamma alpha beta ");
    ck_assert_str_eq(value_of(mcax, "btl_gamma_priority"), "99");

    mcax = must_open(LIST("btl_gamma_query_priority=99", "btl_gamma_priority=20"));
    ck_assert_str_eq(selected(mcax), "alpha beta gamma ");
}
END_TEST

static const char *const stages[] = {"open", "query"};

START_TEST(component_that_cannot_run_is_quiet_unless_asked_for)
{
    const char *failure = format("btl_beta_%s_status=%d", stages[_i], MCAX_UNSUPPORTED);
    mcax_t *mcax = must_open(LIST(failure));
    ck_assert_str_eq(selected(mcax), "alpha gamma ");
    ck_assert_str_eq(component_named(mcax, "beta")->unused_because, "the driver is away");
    ck_assert_int_eq(occurrences(read_file("events"), "close beta"), _i);
    ck_assert_str_eq(take_log(), "");

    must_open(LIST(failure, "verbose=1"));
    assert_has(take_log(), "skipping btl beta", "the driver is away");
    assert_has(must_fail_to_open(MCAX_INVALID, LIST(failure, "btl=alpha,beta")), "\"beta\"",
               "cannot run: the driver is away");
    assert_lacks(mcax_last_error(), "choices");
}
END_TEST

START_TEST(component_that_gives_no_reason_does_not_get_a_stale_error)
{
    mcax_fail(MCAX_BUSY, "the caller's own failure");
    mcax_t *mcax = must_open(LIST(format("btl_beta_open_status=%d", MCAX_SYSTEM), "btl_beta_reason="));
    ck_assert_str_eq(component_named(mcax, "beta")->unused_because, "it gave MCAX_SYSTEM and no reason");
    ck_assert_str_eq(mcax_last_error(), "the caller's own failure");
}
END_TEST

static const mcax_status_t fatal[] = {MCAX_INVALID, MCAX_NO_RESOURCE};

START_TEST(bad_settings_or_exhaustion_in_a_component_fail_the_context)
{
    assert_has(must_fail_to_open(fatal[_i], LIST(format("btl_beta_query_status=%d", fatal[_i]))), "btl beta",
               "the driver is away");
    assert_has(read_file("events"), "close beta", "close alpha");
}
END_TEST

/* ---- Two processes ---- */

/*
 * Runs in the child until the parent closes the socket. It sends its context's address. Then, for each address that the
 * parent sends, it connects and replies with the transport's name.
 */
static void run_peer(const char *const *settings, FILE *parent)
{
    mcax_t *mcax;
    char address[1024];
    if (mcax_open(settings, &mcax) != MCAX_OK)
        _exit(1);
    dprintf(fileno(parent), "%s\n", mcax_address(mcax));

    mcax_peer_t peer;
    while (fgets(address, sizeof(address), parent))
        dprintf(fileno(parent), "%s\n",
                mcax_connect(mcax, address, &peer, NULL) == MCAX_OK ? mcax_peer_transport(mcax, peer) : "none");
    _exit(0);
}

/* Connects two processes with these settings. Returns the transport that both report, or the status and the error. */
static const char *negotiate_btl(const char *const *ours, const char *const *theirs)
{
    int ends[2];
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    pid_t child = fork();
    close(ends[child == 0]);
    FILE *other = fdopen(ends[child != 0], "r");
    if (child == 0)
        run_peer(theirs, other);

    char line[1024];
    ck_assert(fgets(line, sizeof(line), other));
    mcax_t *mcax = must_open(ours);
    mcax_peer_t peer;
    mcax_status_t status = mcax_connect(mcax, line, &peer, NULL);
    const char *outcome = format("%s: %s", mcax_status_name(status), mcax_last_error());
    if (status == MCAX_OK) {
        outcome = format("%s", mcax_peer_transport(mcax, peer));
        dprintf(fileno(other), "%s\n", mcax_address(mcax));
        ck_assert(fgets(line, sizeof(line), other));
        ck_assert_str_eq(line, format("%s\n", outcome));
    }
    fclose(other);
    ck_assert_int_eq(waitpid(child, NULL, 0), child);
    return outcome;
}

START_TEST(peers_agree_on_the_highest_summed_priority)
{
    /* Neither side's first choice has the highest sum. */
    ck_assert_str_eq(negotiate_btl(LIST("btl_alpha_priority=90", "btl_beta_priority=0", "btl_gamma_priority=60"),
                                   LIST("btl_alpha_priority=0", "btl_beta_priority=90", "btl_gamma_priority=60")),
                     "gamma");
}
END_TEST

START_TEST(peers_agree_where_the_sums_are_equal)
{
    const char *transport =
        negotiate_btl(LIST("btl=^alpha", "btl_beta_priority=21"), LIST("btl=^alpha", "btl_gamma_priority=21"));
    ck_assert_msg(strcmp(transport, "beta") == 0 || strcmp(transport, "gamma") == 0, "%s", transport);
}
END_TEST

START_TEST(peers_use_only_what_both_have)
{
    ck_assert_str_eq(negotiate_btl(LIST("btl=alpha,gamma"), LIST("btl=beta,gamma")), "gamma");
}
END_TEST

START_TEST(btl_that_either_side_declines_gives_way_to_the_next)
{
    const char *const *willing = LIST("btl=^alpha"), *const *unwilling = LIST("btl=^alpha", "btl_beta_decline=no");
    ck_assert_str_eq(_i == 0 ? negotiate_btl(willing, unwilling) : negotiate_btl(unwilling, willing), "gamma");
}
END_TEST

START_TEST(unreachable_lists_each_btl_and_why_it_declined)
{
    const char *outcome =
        negotiate_btl(LIST("btl_beta_decline=no cable"), LIST("btl=^alpha", "btl_gamma_decline=no switch"));
    assert_has(outcome, "MCAX_UNREACHABLE", "alpha");
    assert_has(outcome, "beta", "no cable");
    assert_has(outcome, "gamma", "no switch");
}
END_TEST

START_TEST(link_interfaces_is_a_list_as_btl_is)
{
    must_open(LIST("link_interfaces=lo, 127.0.0.0/8"));
    assert_has(must_fail_to_open(MCAX_INVALID, LIST("link_interfaces=lo,^eth0")), "link_interfaces", "lo,^eth0");
}
END_TEST

void add_selection_tests(Suite *suite)
{
    TCase *tests = sandbox_case(suite, "selection");
    tcase_add_checked_fixture(tests, install_three_btls, close_context);
    tcase_add_loop_test(tests, list_selects_and_nothing_else_is_loaded, 0, COUNT(lists));
    tcase_add_loop_test(tests, misspelt_exclusion_leaves_out_nothing_and_warns, 0, COUNT(vain_exclusions));
    tcase_add_test(tests, mixed_list_is_an_error);
    tcase_add_test(tests, unknown_component_fails_with_the_choices_and_folders);
    tcase_add_test(tests, components_come_by_priority_then_name);
    tcase_add_test(tests, query_sets_the_priority_unless_the_user_has);
    tcase_add_loop_test(tests, component_that_cannot_run_is_quiet_unless_asked_for, 0, COUNT(stages));
    tcase_add_test(tests, component_that_gives_no_reason_does_not_get_a_stale_error);
    tcase_add_loop_test(tests, bad_settings_or_exhaustion_in_a_component_fail_the_context, 0, COUNT(fatal));

    tests = sandbox_case(suite, "peers");
    tcase_add_checked_fixture(tests, install_three_btls, close_context);
    tcase_add_test(tests, peers_agree_on_the_highest_summed_priority);
    tcase_add_test(tests, peers_agree_where_the_sums_are_equal);
    tcase_add_test(tests, peers_use_only_what_both_have);
    tcase_add_loop_test(tests, btl_that_either_side_declines_gives_way_to_the_next, 0, 2);
    tcase_add_test(tests, unreachable_lists_each_btl_and_why_it_declined);
    tcase_add_test(tests, link_interfaces_is_a_list_as_btl_is);
}
