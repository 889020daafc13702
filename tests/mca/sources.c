/* Tests of the precedence of the sources of settings, and of the handling of old and misspelt names. */
#include "suite.h"

#include <stdio.h>
#include <unistd.h>

/* ---- A copy of the library in an installation tree of its own, which host.c loads ---- */

/* The library's folder, nested deeply enough that its relative path to etc stays inside the tree. */
static const char *lib_folder(const char *tree)
{
    return format("%s%s", tree, repeat("/lib", (size_t)occurrences(MCAX_LIB_TO_ETC, "../")));
}

static const char *in_etc(const char *tree, const char *file)
{
    return in_sandbox(format("%s/%s/%s", tree, &MCAX_LIB_TO_ETC[3 * occurrences(MCAX_LIB_TO_ETC, "../")], file));
}

#define SITE_FILE in_etc("tree", "mcax-params.conf")
#define OVERRIDE_FILE in_etc("tree", "mcax-params-override.conf")

static void install_tree(void)
{
    copy_file(in_build(".libs/libmcax.so"), format("%s/libmcax.so", lib_folder("tree")));
    install_test_btl(format("%s/mcax", lib_folder("tree")), "alpha");
}

static const char *run_host(int status, const char *first_setting, const char *second_setting)
{
    return run(status, LIST(in_build("tests/mca/host"), format("%s/libmcax.so", lib_folder("tree")), first_setting,
                            second_setting));
}

/* The sources, from the highest precedence down. Iteration _i of the test leaves out the first _i. */
enum { OVERRIDE, CALLER, ENVIRONMENT, LEFT_FILE, RIGHT_FILE, USER, SITE, DEFAULT, SOURCE_COUNT };

START_TEST(highest_source_wins)
{
    const char *files[SOURCE_COUNT] = {[OVERRIDE] = OVERRIDE_FILE,
                                       [LEFT_FILE] = in_sandbox("left"),
                                       [RIGHT_FILE] = in_sandbox("right"),
                                       [USER] = in_sandbox(USER_FILE),
                                       [SITE] = SITE_FILE};
    const char *sources[SOURCE_COUNT] = {[CALLER] = "settings (mcax_open or --mca)",
                                         [ENVIRONMENT] = "environment (MCAX_BTL_ALPHA_COUNT)",
                                         [DEFAULT] = "default"};
    const char *files_read = "";
    for (int source = 0; source < SOURCE_COUNT; source++) {
        if (!files[source])
            continue;
        write_file(files[source], source >= _i ? format("# a note\nbtl_alpha_count = %d\n", source) : "");
        sources[source] = format("file (%s:2)", files[source]);
        files_read = format("%sread %s\n", files_read, files[source]);
    }
    if (ENVIRONMENT >= _i)
        setenv("MCAX_BTL_ALPHA_COUNT", format("%d", ENVIRONMENT), 1);

    /* Each source sets the count to its own number. alpha's default, 7, equals DEFAULT. */
    assert_has(run_host(0, format("param_files=%s,%s", files[LEFT_FILE], files[RIGHT_FILE]),
                        CALLER >= _i ? format("btl_alpha_count=%d", CALLER) : NULL),
               files_read, format("btl_alpha_count=%d from %s\n", _i, sources[_i]));
    ck_assert_int_eq(occurrences(take_log(), "warning"), _i == OVERRIDE);
}
END_TEST

START_TEST(overriding_a_users_value_warns)
{
    write_file(OVERRIDE_FILE, "btl_alpha_size = 8k\n");
    setenv("MCAX_BTL_ALPHA_SIZE", "1m", 1);
    assert_has(run_host(0, NULL, NULL), "btl_alpha_size=8192");
    assert_has(take_log(), "warning", "btl_alpha_size", "1m", "MCAX_BTL_ALPHA_SIZE", "overridden", "8k", OVERRIDE_FILE);
}
END_TEST

START_TEST(override_is_quiet_where_no_user_loses)
{
    write_file(OVERRIDE_FILE, "btl_alpha_size = 8k\nbtl_alpha_count = 1\n");
    write_file(SITE_FILE, "btl_alpha_count = 2\n");
    assert_has(run_host(0, "btl_alpha_size=8192", NULL), "btl_alpha_count=1", "btl_alpha_size=8192");
    ck_assert_str_eq(take_log(), "");
}
END_TEST

START_TEST(nothing_turns_the_override_file_off)
{
    write_file(OVERRIDE_FILE, "btl_alpha_size = 8k\n");
    unsetenv("HOME");
    assert_has(run_host(0, "param_files=", "btl_alpha_bytes=1"), "btl_alpha_size=8192");
}
END_TEST

START_TEST(unreadable_override_file_is_an_error)
{
    write_file(format("%s/inside", OVERRIDE_FILE), "");
    assert_has(run_host(1, NULL, NULL), OVERRIDE_FILE, "Is a directory");
}
END_TEST

START_TEST(moved_tree_works_with_no_environment)
{
    write_file(SITE_FILE, "btl_alpha_count = 1\n");
    ck_assert_int_eq(rename("tree", "moved tree"), 0);
    /* The library is loaded through a symbolic link, by a relative path, from a folder that the program then leaves. */
    ck_assert_int_eq(symlink(format("%s/libmcax.so", lib_folder("moved tree")), "link.so"), 0);

    assert_has(run(0, LIST("env", "-i", in_build("tests/mca/host"), "./link.so")),
               format("selected alpha from %s/mcax/mcax_btl_alpha.so", in_sandbox(lib_folder("moved tree"))),
               format("btl_alpha_count=1 from file (%s:1)", in_etc("moved tree", "mcax-params.conf")));
    ck_assert_str_eq(take_log(), "");
}
END_TEST

START_TEST(component_path_comes_before_the_installed_folder)
{
    const char *own = install_test_btl("plugins", "alpha"), *description = run_host(0, NULL, NULL);
    assert_has(description, format("selected alpha from %s", own));
    ck_assert_int_eq(occurrences(description, " alpha from "), 1);
}
END_TEST

/* ---- In this process ---- */

static const char *const variables[] = {"MCAX_BTL_ALPHA_SIZE", "MCAX_btl_alpha_size", "MCAX_Btl_Alpha_Size",
                                        "MCAX_MCA_btl_alpha_size", "mcax_btl_alpha_size"};

START_TEST(variable_works_in_each_spelling)
{
    setenv(variables[_i], "8k", 1);
    const mcax_param_info_t *size = param_named(must_open(NULL), "btl_alpha_size");
    ck_assert_str_eq(size->value, "8192");
    ck_assert_str_eq(size->source, format("environment (%s)", variables[_i]));
    ck_assert_str_eq(take_log(), "");
}
END_TEST

START_TEST(two_spellings_that_disagree_warn)
{
    setenv("MCAX_BTL_ALPHA_SIZE", "1", 1);
    setenv("MCAX_MCA_btl_alpha_size", "2", 1);
    ck_assert_str_eq(value_of(must_open(NULL), "btl_alpha_size"), "2");
    assert_has(take_log(), "MCAX_BTL_ALPHA_SIZE", "overridden", "MCAX_MCA_btl_alpha_size");
}
END_TEST

START_TEST(settings_are_copied_and_take_any_case)
{
    char setting[] = " BTL_alpha_Text = mine ";
    mcax_t *mcax = must_open(LIST("btl_alpha_text=earlier", setting));
    memset(setting, 'x', strlen(setting));
    ck_assert_str_eq(value_of(mcax, "Btl_Alpha_Text"), "mine");
}
END_TEST

START_TEST(setting_needs_a_name_and_an_equals_sign)
{
    assert_has(must_fail_to_open(MCAX_INVALID, LIST("verbose")), "\"verbose\"", "name=value");
    assert_has(must_fail_to_open(MCAX_INVALID, LIST("=1")), "\"=1\"", "name=value");
}
END_TEST

START_TEST(higher_source_overrides_a_bad_value)
{
    write_file(USER_FILE, "btl_alpha_size = lots\n");
    ck_assert_str_eq(value_of(must_open(LIST("btl_alpha_size=1")), "btl_alpha_size"), "1");
}
END_TEST

START_TEST(unset_home_only_skips_the_users_file)
{
    write_file(USER_FILE, "btl_alpha_count = 1\n");
    write_file("named", "btl_alpha_size = 1\n");
    unsetenv("HOME");
    mcax_t *mcax = must_open(LIST("param_files=named"));
    ck_assert_str_eq(value_of(mcax, "btl_alpha_count"), "7");
    ck_assert_str_eq(mcax_param_file(mcax, 0), "named");
    ck_assert_ptr_null(mcax_param_file(mcax, 1));
    ck_assert_str_eq(take_log(), "");
}
END_TEST

START_TEST(named_file_that_cannot_be_read_is_an_error)
{
    setenv("MCAX_PARAM_FILES", "absent.conf", 1);
    assert_has(must_fail_to_open(MCAX_INVALID, NULL), "absent.conf", "No such file", "MCAX_PARAM_FILES");
    assert_has(must_fail_to_open(MCAX_INVALID, LIST("param_files=plugins")), "plugins", "Is a directory");
}
END_TEST

START_TEST(users_file_can_name_files_but_those_cannot)
{
    write_file(USER_FILE, "param_files = ~/first\nbtl_alpha_count = 1\n");
    write_file("home/first", "btl_alpha_count = 2\nparam_files = ~/second\n");
    ck_assert_str_eq(value_of(must_open(NULL), "btl_alpha_count"), "2");
    assert_has(take_log(), "warning: param_files", "first:2", "no effect");
}
END_TEST

START_TEST(higher_source_wins_whichever_name_it_uses)
{
    write_file(USER_FILE, "btl_alpha_bytes = 1\nbtl_alpha_bytes = 2\n");
    setenv("MCAX_BTL_ALPHA_SIZE", "3", 1);
    ck_assert_str_eq(value_of(must_open(NULL), "btl_alpha_size"), "3");
    const char *log = take_log();
    assert_has(log, "warning: btl_alpha_bytes", "params.conf:2", "old name", "btl_alpha_size");
    ck_assert_int_eq(occurrences(log, "\n"), 1);

    ck_assert_str_eq(value_of(must_open(LIST("btl_first_size=4")), "btl_alpha_size"), "4");
    ck_assert_int_eq(occurrences(take_log(), "\n"), 1);
}
END_TEST

static const struct {
    const char *written, *nearest;
} misspelt[] = {
    {"verbos", "verbose"},
    {"blt", "btl"},
    {"port", "link_port"},
    {"link_mptcp", "link_multipath"},
    {"btl_alpha_szie", "btl_alpha_size"},
    {"window", "btl_alpha_window"},
    {"btl-alpha-size", "btl_alpha_size"},
    {"btl_alhpa_size", "btl_alpha_size"},
};

START_TEST(misspelt_name_warns_with_its_place_and_the_nearest_name)
{
    write_file(USER_FILE, format("\n\n%s = 1\n", misspelt[_i].written));
    setenv(format("MCAX_%s", misspelt[_i].written), "1", 1);
    must_open(NULL);
    const char *nearest = format("the nearest is %s\n", misspelt[_i].nearest);
    assert_has(take_log(), "warning", misspelt[_i].written, "params.conf:3", nearest, "warning",
               format("environment (MCAX_%s)", misspelt[_i].written), nearest);
}
END_TEST

START_TEST(misspelt_name_among_the_callers_settings_is_an_error)
{
    assert_has(must_fail_to_open(MCAX_INVALID, LIST("btl_alpha_szie=1")), "btl_alpha_szie", "mcax_open",
               "btl_alpha_size");
}
END_TEST

START_TEST(names_of_absent_or_unselected_components_are_quiet)
{
    install_test_btl("plugins", "beta");
    write_file(USER_FILE, "btl_openib_limit = x\nrcache_absent_limit = x\nbtl_alpha_szie = x\nbtl_alpha_size = x\n");
    setenv("MCAX_BTL_BETA_NONSENSE", "x", 1);
    setenv("MCAX_TEST_ANYTHING", "x", 1);
    setenv("MCAXIMUM", "x", 1);
    must_open(LIST("btl=^alpha", format("btl_beta_query_status=%d", MCAX_UNSUPPORTED), "btl_gone_priority=1"));
    ck_assert_str_eq(take_log(), "");
}
END_TEST

START_TEST(open_mpis_base_is_not_taken_for_an_absent_component)
{
    setenv("MCAX_MCA_btl_base_verbose", "100", 1);
    must_open(NULL);
    assert_has(take_log(), "btl_base_verbose", "not a parameter");
}
END_TEST

static const struct {
    const char *variable, *value;
    bool is_under_mpirun;
    const char *advice; /* NULL if it must not warn */
} for_open_mpi[] = {
    {"OMPI_MCA_spin_time", "5us", false, "MCAX_SPIN_TIME=5us`"},
    {"OMPI_MCA_mcax_spin_time", "5us", true, "MCAX_SPIN_TIME=5us`"},
    {"OMPI_MCA_btl_alpha_text", "a b", true, "MCAX_BTL_ALPHA_TEXT='a b'`"},
    {"OMPI_MCA_spin_time", "0.2ms", true, NULL},
    {"OMPI_MCA_btl", "self,alpha", false, "MCAX_BTL=self,alpha`"},
    {"OMPI_MCA_btl", "^alpha", true, "MCAX_BTL='^alpha'`"},
    {"OMPI_MCA_btl", "self", true, "MCAX_BTL=self`"},
    {"OMPI_MCA_btl", "self", false, NULL},
    {"OMPI_MCA_btl", "self,vader", true, NULL},
    {"OMPI_MCA_btl", "^openib", true, NULL},
    {"OMPI_MCA_pml", "ucx", true, NULL},
};

START_TEST(variable_of_open_mpi_is_never_obeyed_and_warns_if_it_is_for_mcax)
{
    setenv(for_open_mpi[_i].variable, for_open_mpi[_i].value, 1);
    if (for_open_mpi[_i].is_under_mpirun)
        setenv("OMPI_COMM_WORLD_SIZE", "1", 1);
    mcax_t *mcax = must_open(NULL);
    for (const char *const *name = LIST("spin_time", "btl", "btl_alpha_text"); *name; name++)
        ck_assert_str_eq(param_named(mcax, *name)->source, "default");
    if (for_open_mpi[_i].advice)
        assert_has(take_log(), "warning", for_open_mpi[_i].variable, "`mpirun -x ", for_open_mpi[_i].advice);
    else
        ck_assert_str_eq(take_log(), "");
}
END_TEST

START_TEST(many_misspellings_are_summarised)
{
    write_file(USER_FILE, repeat("x=\n", 100000));
    must_open(NULL);
    const char *log = take_log();
    ck_assert_int_eq(occurrences(log, "\n"), 21);
    assert_has(log, "99980 more");
}
END_TEST

START_TEST(documented_parameters_exist)
{
    mcax_t *mcax = must_open(NULL);
    for (const char *const *name =
             LIST("btl", "accelerator", "rcache", "launch", "verbose", "param_files", "component_path", "peer_timeout",
                  "connect_timeout", "require_direct", "max_callback_size", "link_socket_dir", "link_interfaces",
                  "link_port", "btl_alpha_priority");
         *name; name++)
        ck_assert_str_eq(param_named(mcax, *name)->value, value_of(mcax, *name));

    ck_assert_int_eq(mcax_get_param(mcax, "nonsense", &(const char *){0}), MCAX_INVALID);
    assert_has(mcax_last_error(), "nonsense", "mcax info");
}
END_TEST

#ifdef WITH_SMCUDA
START_TEST(smcuda_has_its_documented_parameters_and_enables_every_path)
{
    mcax_t *mcax = must_open(LIST(format("component_path=%s", in_build("components/smcuda/.libs")),
                                  "btl_smcuda_eager_limit=8k", "btl_smcuda_priority=5"));
    ck_assert_str_eq(value_of(mcax, "btl_smcuda_eager_limit"), "8192");
    ck_assert_int_eq(component_named(mcax, "smcuda")->priority, 5);
    ck_assert_str_eq(value_of(mcax, "btl_smcuda_use_cma"), "true");
    ck_assert_str_eq(value_of(mcax, "btl_smcuda_use_cuda_ipc"), "true");
    ck_assert_str_eq(value_of(mcax, "btl_smcuda_use_cuda_ipc_same_gpu"), "true");
}
END_TEST
#endif

void add_source_tests(Suite *suite)
{
    TCase *tests = sandbox_case(suite, "tree");
    tcase_add_checked_fixture(tests, install_tree, NULL);
    tcase_add_loop_test(tests, highest_source_wins, 0, SOURCE_COUNT);
    tcase_add_test(tests, overriding_a_users_value_warns);
    tcase_add_test(tests, override_is_quiet_where_no_user_loses);
    tcase_add_test(tests, nothing_turns_the_override_file_off);
    tcase_add_test(tests, unreadable_override_file_is_an_error);
    tcase_add_test(tests, moved_tree_works_with_no_environment);
    tcase_add_test(tests, component_path_comes_before_the_installed_folder);

    tests = sandbox_case(suite, "sources");
    tcase_add_checked_fixture(tests, link_alpha, close_context);
    tcase_add_loop_test(tests, variable_works_in_each_spelling, 0, COUNT(variables));
    tcase_add_test(tests, two_spellings_that_disagree_warn);
    tcase_add_test(tests, settings_are_copied_and_take_any_case);
    tcase_add_test(tests, setting_needs_a_name_and_an_equals_sign);
    tcase_add_test(tests, higher_source_overrides_a_bad_value);
    tcase_add_test(tests, unset_home_only_skips_the_users_file);
    tcase_add_test(tests, named_file_that_cannot_be_read_is_an_error);
    tcase_add_test(tests, users_file_can_name_files_but_those_cannot);
    tcase_add_test(tests, higher_source_wins_whichever_name_it_uses);
    tcase_add_loop_test(tests, misspelt_name_warns_with_its_place_and_the_nearest_name, 0, COUNT(misspelt));
    tcase_add_test(tests, misspelt_name_among_the_callers_settings_is_an_error);
    tcase_add_test(tests, names_of_absent_or_unselected_components_are_quiet);
    tcase_add_test(tests, open_mpis_base_is_not_taken_for_an_absent_component);
    tcase_add_loop_test(tests, variable_of_open_mpi_is_never_obeyed_and_warns_if_it_is_for_mcax, 0,
                        COUNT(for_open_mpi));
    tcase_add_test(tests, many_misspellings_are_summarised);
    tcase_add_test(tests, documented_parameters_exist);
#ifdef WITH_SMCUDA
    tcase_add_test(tests, smcuda_has_its_documented_parameters_and_enables_every_path);
#endif
}
