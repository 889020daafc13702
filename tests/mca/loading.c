/* Tests of finding, checking and loading plugins, and of components that are linked in. */
#include "suite.h"

#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

START_TEST(plugin_goes_through_load_open_query_close_and_unload)
{
    const char *path = install_test_btl("plugins", "beta");
    ck_assert_str_eq(component_named(must_open(NULL), "beta")->file, path);
    close_context();
    ck_assert_str_eq(read_file("events"),
                     "load mcax_btl_beta.so\nopen beta\nquery beta\nclose beta\nunload mcax_btl_beta.so\n");
}
END_TEST

static const char *const component_paths[] = {"first:second", "first,second", " first/ ,./first:second"};

START_TEST(first_plugin_of_a_name_wins)
{
    const char *first = install_test_btl("first", "alpha");
    install_test_btl("second", "alpha");
    install_test_btl("second", "beta");
    mcax_t *mcax = must_open(LIST(format("component_path=%s", component_paths[_i])));
    ck_assert_str_eq(selected(mcax), "alpha beta ");
    ck_assert_str_eq(component_named(mcax, "alpha")->file, first);
    ck_assert_int_eq(occurrences(read_file("events"), "load mcax_btl_alpha.so"), 1);
    ck_assert_str_eq(take_log(), "");
}
END_TEST

START_TEST(broken_plugin_does_not_hide_a_valid_one)
{
    write_file("first/mcax_btl_alpha.so", "junk");
    install_test_btl("second", "alpha");
    ck_assert_str_eq(selected(must_open(LIST("component_path=first:first:second", "btl=alpha"))), "alpha ");
    ck_assert_int_eq(occurrences(take_log(), "first/mcax_btl_alpha.so"), 1);
}
END_TEST

START_TEST(other_files_in_the_folder_are_ignored)
{
    for (const char *const *name = LIST("README", "mcax_btl_alpha.la", "mcax_btl_alpha.so.old", "mcax_btl_.so",
                                        "libmcax_my_helpers.so", "libalpha.so", ".mcax_btl_alpha.so");
         *name; name++)
        write_file(format("plugins/%s", *name), "junk");
    ck_assert_ptr_null(mcax_component_info(must_open(NULL), 0));
    ck_assert_str_eq(take_log(), "");
}
END_TEST

static const struct {
    const char *file, *reason;
} misnamed[] = {
    {"mcax_pml_ob1.so", "no framework pml, and none can be added; the frameworks are accelerator, rcache, btl, launch"},
    {"libmcax_btl_alpha.so", "must be named mcax_btl_NAME.so"},
    {"mcax_btl_My-Own.so", "lower-case letters"},
};

START_TEST(file_that_is_named_almost_like_a_plugin_is_reported)
{
    write_file(format("plugins/%s", misnamed[_i].file), "junk");
    ck_assert_ptr_null(mcax_component_info(must_open(NULL), 0));
    assert_has(take_log(), "warning: skipping", misnamed[_i].file, misnamed[_i].reason);
}
END_TEST

static const struct {
    const char *folder, *ending;
} wrong_folders[] = {
    {"absent", "No such file or directory\n"},
    {"absent/deeper", "No such file or directory\n"},
    {"plugin", "; the nearest is plugins\n"},
    {"./plguins/", "; the nearest is ./plugins\n"},
    {"plugins/mcax_btl_alpha.so", "; name the folder that holds the plugin\n"},
};

START_TEST(component_path_that_is_no_folder_warns_and_the_rest_is_searched)
{
    install_test_btl("plugins", "alpha");
    setenv("MCAX_COMPONENT_PATH", format("%s:plugins", wrong_folders[_i].folder), 1);
    ck_assert_str_eq(selected(must_open(NULL)), "alpha ");
    const char *log = take_log();
    assert_has(log, "warning: component_path", "MCAX_COMPONENT_PATH", wrong_folders[_i].folder,
               wrong_folders[_i].ending);
    ck_assert_int_eq(occurrences(log, "\n"), 1);
}
END_TEST

static void assert_skipped(const char *name, const char *reason, bool warns)
{
    const char *path = in_sandbox(format("plugins/mcax_btl_%s.so", name));
    install_test_btl("plugins", "alpha");
    mcax_t *mcax = must_open(NULL);
    ck_assert_str_eq(selected(mcax), "alpha ");
    assert_has(component_named(mcax, name)->unused_because, reason);
    if (warns)
        assert_has(take_log(), "warning", path, reason);
    else
        ck_assert_str_eq(take_log(), "");

    if (strcmp(name, "self") != 0) {
        const char *error = must_fail_to_open(MCAX_INVALID, LIST(format("btl=%s", name)));
        if (strstr(error, "cannot run")) { /* the user has named the right plugin, so the others are beside the point */
            assert_has(error, path, reason);
            assert_lacks(error, "choices");
        } else {
            assert_has(error, path, "cannot load", reason, "choices", "alpha", in_sandbox("plugins"));
        }
    }
    assert_lacks(read_file("events"), "open plain");
}

static const struct {
    const char *name, *reason;
} faulty[] = {
    {"futurecore", "core ABI 99"},
    {"futurebtl", "btl ABI 98"},
    {"stunted", "size 12"},
    {"renamed", "names it btl original"},
    {"self", "belongs to the library"},
    {"tableless", "no table"},
    {"armless", "arm"},
    {"unexported", "does not export mcax_btl_unexported_component"},
    {"baddefault", "count has no valid default"},
    {"badoffset", "count lies outside"},
    {"badtype", "count has an unknown type"},
    {"badname", "priority has a name that is taken"},
};

START_TEST(faulty_plugin_is_skipped_uncalled_with_its_file_and_the_reason)
{
    install_test_btl("plugins", faulty[_i].name);
    assert_skipped(faulty[_i].name, faulty[_i].reason, true);
}
END_TEST

START_TEST(junk_is_skipped_with_the_loaders_reason)
{
    write_file("plugins/mcax_btl_junk.so", repeat("junk\n", 100));
    assert_skipped("junk", "invalid ELF header", true);
    write_file("plugins/mcax_btl_junk.so", "");
    assert_skipped("junk", "file too short", true);
}
END_TEST

START_TEST(truncated_plugin_is_skipped)
{
    ck_assert_int_eq(truncate(install_test_btl("plugins", "beta"), 4096), 0);
    assert_skipped("beta", "truncated", true);
}
END_TEST

START_TEST(pipe_or_dangling_link_is_skipped)
{
    ck_assert(mkfifo("plugins/mcax_btl_pipe.so", 0644) == 0 && symlink("absent", "plugins/mcax_btl_link.so") == 0);
    assert_skipped("pipe", "not a regular file", true);
    assert_skipped("link", "No such file", true);
}
END_TEST

START_TEST(missing_function_is_found_before_it_is_called)
{
    copy_file(in_build("tests/mca/plugins/.libs/unlinked.so"), "plugins/mcax_btl_needy.so");
    assert_skipped("needy", "undefined symbol: driver_start", true);
}
END_TEST

START_TEST(missing_or_broken_dependency_is_quiet_unless_asked_for)
{
    copy_file(in_build("tests/mca/plugins/.libs/needy.so"), "plugins/mcax_btl_needy.so");
    assert_skipped("needy", "libdriver.so: cannot open shared object file", false);
    write_file("plugins/libdriver.so", repeat("junk\n", 100));
    assert_skipped("needy", "libdriver.so: invalid ELF header", false);
    copy_file(in_build("tests/mca/plugins/.libs/libdriver.so"), "plugins/libdriver.so");
    assert_skipped("needy", "the driver finds no device", false);
}
END_TEST

START_TEST(shorter_and_longer_tables_work)
{
    install_test_btl("plugins", "older");
    install_test_btl("plugins", "newer");
    mcax_t *mcax = must_open(NULL);
    ck_assert_str_eq(selected(mcax), "newer older ");
    ck_assert_int_eq(mcax_progress(mcax, 1), MCAX_TIMEOUT);
}
END_TEST

static void on_signal(int number, siginfo_t *info, void *context)
{
    (void)number, (void)info, (void)context;
}

static void assert_dispositions(const struct sigaction expected[NSIG])
{
    struct sigaction now;
    for (int number = 1; number < NSIG; number++)
        if (sigaction(number, NULL, &now) == 0)
            ck_assert_msg(now.sa_handler == expected[number].sa_handler &&
                              (now.sa_flags & SA_SIGINFO) == (expected[number].sa_flags & SA_SIGINFO),
                          "signal %d has changed", number);
}

START_TEST(signal_handlers_that_a_plugin_replaces_are_restored)
{
    sigaction(SIGHUP, &(struct sigaction){.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO}, NULL);
    sigaction(SIGPIPE, &(struct sigaction){.sa_handler = SIG_IGN}, NULL);
    struct sigaction before[NSIG] = {0};
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &before[number]);

    install_test_btl("plugins", "alpha");
    install_test_btl("plugins", "futurecore");
    must_open(NULL);
    assert_dispositions(before);
    close_context();
    assert_has(read_file("events"), "load mcax_btl_alpha.so", "unload mcax_btl_alpha.so");
    assert_dispositions(before);
}
END_TEST

START_TEST(linked_in_component_outranks_a_plugin_from_then_on)
{
    const char *plugin = install_test_btl("plugins", "alpha");
    mcax_t *mcax = must_open(NULL);
    link_alpha();
    ck_assert_str_eq(component_named(mcax, "alpha")->file, plugin);

    mcax = must_open(LIST("btl=alpha"));
    ck_assert_str_eq(component_named(mcax, "alpha")->file, "(linked in)");
    ck_assert_str_eq(component_named(mcax, "alpha")->version, "1.2.3");
    ck_assert_ptr_null(mcax_component_info(mcax, 1));
    ck_assert_str_eq(selected(must_open(LIST("btl=^alpha"))), "");
}
END_TEST

START_TEST(adding_a_component_checks_it)
{
    ck_assert_int_eq(mcax_add_component(NULL), MCAX_INVALID);
    ck_assert_int_eq(mcax_add_component(&mcax_btl_futurecore_component), MCAX_INVALID);
    assert_has(mcax_last_error(), "core ABI 99");

    static const mcax_component_t capital = {MCAX_BTL_COMPONENT("Alpha"), .ops = &test_btl_ops},
                                  duplicate = {MCAX_BTL_COMPONENT("alpha"), .ops = &test_btl_ops},
                                  unknown_framework = {MCAX_COMPONENT("pml", 1, "ob1"), .ops = &test_btl_ops};
    ck_assert_int_eq(mcax_add_component(&capital), MCAX_INVALID);
    link_alpha();
    link_alpha();
    ck_assert_int_eq(mcax_add_component(&duplicate), MCAX_INVALID);
    ck_assert_int_eq(mcax_add_component(&unknown_framework), MCAX_INVALID);
    assert_has(mcax_last_error(), "ob1", "no framework pml", "accelerator, rcache, btl, launch");
    ck_assert_str_eq(selected(must_open(NULL)), "alpha ");
    ck_assert_str_eq(take_log(), "");
}
END_TEST

START_TEST(lack_of_descriptors_is_not_reported_as_a_missing_plugin)
{
    install_test_btl("plugins", "alpha");
    struct rlimit limit;
    ck_assert_int_eq(getrlimit(RLIMIT_NOFILE, &limit), 0);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max});
    mcax_status_t status = mcax_open(NULL, &(mcax_t *){0});
    setrlimit(RLIMIT_NOFILE, &limit);
    ck_assert_int_eq(status, MCAX_NO_RESOURCE);
    assert_has(mcax_last_error(), "ulimit -n");
}
END_TEST

/* Opens and closes many contexts. Returns NULL if each had this thread's setting. */
static void *open_many(void *setting)
{
    const char *own = strchr(setting, '=') + 1, *value;
    for (int round = getenv("MCAX_TEST_FULL") ? 500 : 25; round > 0; round--) {
        mcax_t *mcax;
        if (mcax_open(LIST(setting), &mcax) != MCAX_OK || mcax_get_param(mcax, "btl_alpha_text", &value) != MCAX_OK ||
            strcmp(value, own) != 0 || mcax_close(mcax, MCAX_FOREVER) != MCAX_OK)
            return setting;
    }
    return NULL;
}

START_TEST(threads_open_and_close_contexts_at_once)
{
    install_three_btls();
    pthread_t threads[4];
    for (int i = 0; i < COUNT(threads); i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, open_many, (void *)format("btl_alpha_text=%d", i)), 0);
    for (int i = 0; i < COUNT(threads); i++) {
        void *failure;
        pthread_join(threads[i], &failure);
        ck_assert_ptr_null(failure);
    }
    const char *events = read_file("events");
    ck_assert_int_eq(2 * occurrences(events, "unload "), occurrences(events, "load "));
}
END_TEST

void add_loading_tests(Suite *suite)
{
    TCase *tests = sandbox_case(suite, "loading");
    tcase_add_checked_fixture(tests, NULL, close_context);
    tcase_add_test(tests, plugin_goes_through_load_open_query_close_and_unload);
    tcase_add_loop_test(tests, first_plugin_of_a_name_wins, 0, COUNT(component_paths));
    tcase_add_test(tests, broken_plugin_does_not_hide_a_valid_one);
    tcase_add_test(tests, other_files_in_the_folder_are_ignored);
    tcase_add_loop_test(tests, file_that_is_named_almost_like_a_plugin_is_reported, 0, COUNT(misnamed));
    tcase_add_loop_test(tests, component_path_that_is_no_folder_warns_and_the_rest_is_searched, 0,
                        COUNT(wrong_folders));
    tcase_add_loop_test(tests, faulty_plugin_is_skipped_uncalled_with_its_file_and_the_reason, 0, COUNT(faulty));
    tcase_add_test(tests, junk_is_skipped_with_the_loaders_reason);
    tcase_add_test(tests, truncated_plugin_is_skipped);
    tcase_add_test(tests, pipe_or_dangling_link_is_skipped);
    tcase_add_test(tests, missing_function_is_found_before_it_is_called);
    tcase_add_test(tests, missing_or_broken_dependency_is_quiet_unless_asked_for);
    tcase_add_test(tests, shorter_and_longer_tables_work);
    tcase_add_test(tests, signal_handlers_that_a_plugin_replaces_are_restored);
    tcase_add_test(tests, linked_in_component_outranks_a_plugin_from_then_on);
    tcase_add_test(tests, adding_a_component_checks_it);
    tcase_add_test(tests, lack_of_descriptors_is_not_reported_as_a_missing_plugin);

    tests = sandbox_case(suite, "threads");
    tcase_set_tags(tests, "threaded");
    tcase_add_test(tests, threads_open_and_close_contexts_at_once);
}
