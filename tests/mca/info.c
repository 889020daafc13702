/* Tests of the command `mcax info`. */
#include "suite.h"

#define INFO(status, ...) run(status, LIST(in_build("framework/tools/mcax"), "info", __VA_ARGS__))

START_TEST(plain_form_lists_version_files_components_parameters_and_counters)
{
    write_file(USER_FILE, format("btl = ^gamma\nbtl_beta_open_status = %d\n", MCAX_UNSUPPORTED));
    const char *output = INFO(0, NULL);
    assert_has(output, format("mcax %s\n", PACKAGE_VERSION), in_sandbox(USER_FILE),
               "btl alpha 1.2.3, priority 30: can run", "mcax_btl_alpha.so",
               "btl beta, priority 20: not used: the driver is away", "btl gamma", "excluded", "btl self", "(built in)",
               "verbose = 0  [default]", "btl = ^gamma  [file (", "btl_alpha_flag = true", "A flag.",
               "btl_alpha_count = 7", "btl_beta_open_status = -11", "btl_alpha_apples", "Apples counted.");
    assert_lacks(output, "btl_alpha_size");
    ck_assert_str_eq(take_log(), "");
}
END_TEST

static const struct {
    const char *arguments[5];
    const char *listed, *left_out;
} choices[] = {
    {{"--all"}, "btl_alpha_search =", "--all lists more"},
    {{"--level", "4"}, "btl_alpha_size =", "btl_alpha_window"},
    {{"--level=1"}, "btl_alpha_flag =", "btl_alpha_count"},
    {{"--param", "btl"}, "btl_beta_reason =", "verbose ="},
    {{"--param", "btl", "alpha"}, "btl_alpha_search =", "beta"},
    {{"--param", "BTL", "Beta"}, "btl beta", "btl_alpha_apples"},
    {{"--param", "btl", "alpha", "--level", "3"}, "btl_alpha_count =", "btl_alpha_size"},
    {{"--param", "btl", "all"}, "btl_gamma_priority =", "verbose ="},
    {{"--param", "btl", "self"}, "btl self, priority 0: can run", "btl alpha"},
    {{"--param", "btl", "base"}, "btl =", "btl_alpha"},
    {{"--param", "mca"}, "verbose =", "btl_alpha"},
    {{"--param", "all", "all"}, "btl_alpha_search =", "--all lists more"},
    {{"--help"}, "Usage: mcax info", "verbose ="},
};

START_TEST(options_widen_or_narrow_the_list)
{
    const char *const *arguments = choices[_i].arguments;
    const char *output = INFO(0, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]);
    assert_has(output, choices[_i].listed);
    assert_lacks(output, choices[_i].left_out);
}
END_TEST

START_TEST(parsable_form_is_that_of_ompi_info)
{
    write_file("site.conf", "\n\nbtl_alpha_size = 8k\n");
    setenv("MCAX_BTL_ALPHA_FLAG", "off", 1);
    const char *output = INFO(0, "--parsable", "--all", "--mca", "param_files", "site.conf", "--mca", "btl", "^beta");
    assert_has(output, "mcax:version:full:" PACKAGE_VERSION "\npath:param_file:site.conf\n",
               "mca:btl:alpha:priority:30\nmca:btl:alpha:selected:true\n",
               "mca:btl:beta:selected:false\nmca:btl:beta:unused_because:excluded",
               "mca:mca:base:param:verbose:value:0\n", "mca:btl:base:param:btl:value:^beta\n",
               "mca:btl:alpha:param:btl_alpha_flag:value:false\n",
               "mca:btl:alpha:param:btl_alpha_size:value:8192\n"
               "mca:btl:alpha:param:btl_alpha_size:source:file (site.conf:3)\n",
               "mca:btl:alpha:counter:btl_alpha_pears:help:Pears counted.\n");
    assert_has(output, "mca:btl:self:selected:true\n");
    ck_assert_int_eq(occurrences(output, "\nmca:") + 2, occurrences(output, "\n"));
}
END_TEST

START_TEST(value_cannot_forge_a_line)
{
    setenv("MCAX_BTL_ALPHA_TEXT", "%s\nmca:forged\033[2J\xc2\x9b\u00e9", 1);
    assert_has(INFO(0, _i == 0 ? "--parsable" : NULL), "%s\\x0amca:forged\\x1b[2J\\xc2\\x9b\u00e9");
}
END_TEST

START_TEST(setting_that_would_fail_a_program_fails_the_command)
{
    setenv("MCAX_BTL_ALPHA_SIZE", "12abc", 1);
    assert_has(INFO(1, NULL), "btl_alpha_size = 16384  [default, in place of a bad value from environment (MCAX_BTL_");
    assert_has(take_log(), must_fail_to_open(MCAX_INVALID, NULL));
}
END_TEST

START_TEST(every_bad_setting_is_shown_once_with_its_source)
{
    write_file(USER_FILE,
               "verbose = loud\nno equals sign\nbtl_alpha_count = 3\nlink_socket_dir = absent\n[btl]\n"
               "verbos = 1\nbtl = alpha,beta,delta,gama\nbtl_alpha_flag = maybe\nparam_files = gone,named\n");
    write_file("named",
               format("btl_beta_reason = btl_beta_open_status is wrong\nbtl_beta_open_status = %d\n", MCAX_INVALID));
    setenv("MCAX_SPIN_TIME", "soon", 1);
    setenv("MCAX_SECRET_FILE", "no-secret", 1);
    const char *output = INFO(1, "--mca", "btl_alpha_szie", "1", "--mca", "btl_alpha_flag", "off");
    assert_has(output, "btl alpha 1.2.3, priority 30: can run", "btl beta, priority 20: not used",
               "link_socket_dir = \"\"  [default, in place of a bad value from file", "btl_alpha_count = 3  [file");

    const char *log = take_log();
    assert_has(log, "warning: btl_alpha_flag = \"maybe\"", "params.conf:8", "overridden", "warning: verbos,");
    ck_assert_int_eq(occurrences(log, "warning"), 2);
    assert_has(log, "params.conf:2: expected", "params.conf:5: expected", "gone", "params.conf:9", "\"loud\"",
               "params.conf:1", "\"soon\"", "MCAX_SPIN_TIME", "cannot open btl beta", "named:2", "\"delta\"",
               "\"gama\"", "btl_alpha_szie");
    assert_has(log, "no-secret", "secret_file was set by environment (MCAX_SECRET_FILE)");
    assert_has(log, "absent", "link_socket_dir was set by file", "params.conf:4");
    ck_assert_int_eq(occurrences(log, "mcax info: "), 11);
}
END_TEST

START_TEST(misspelt_component_hides_no_bad_value_of_another)
{
    setenv("MCAX_BTL", "aplha", 1);
    setenv("MCAX_BTL_ALPHA_SIZE", "12abc", 1);
    assert_has(INFO(1, NULL), "btl = \"\"  [default, in place of a bad value from environment (MCAX_BTL)]");
    const char *log = take_log();
    assert_has(log, "btl_alpha_size = \"12abc\"", "btl, from environment (MCAX_BTL), asks for \"aplha\"");
    ck_assert_int_eq(occurrences(log, "mcax info: "), 2);
}
END_TEST

START_TEST(setting_that_only_warns_does_not_fail_the_command)
{
    setenv("MCAX_VERBOS", "1", 1);
    INFO(0, NULL);
    assert_has(take_log(), "warning", "the nearest is verbose");
}
END_TEST

START_TEST(file_that_is_no_parameter_file_is_given_up)
{
    write_file(USER_FILE, repeat("some prose\n", 1000));
    assert_has(INFO(1, NULL), "verbose = 0");
    ck_assert_int_eq(occurrences(take_log(), "\n"), 20);
}
END_TEST

static const struct {
    int status;
    const char *arguments[3];
    const char *error_text;
} mistakes[] = {
    {2, {"--level", "0"}, "1 to 9"},
    {2, {"--level", "10"}, "1 to 9"},
    {2, {"--level", ""}, "1 to 9"},
    {2, {"--param"}, "needs a value"},
    {2, {"--everything"}, "--everything"},
    {2, {"btl"}, "unexpected argument 'btl'"},
    {1, {"--param", "pml"}, "to 'pml';"},
    {1, {"--param", "all", "delta"}, "to 'delta';"},
    {1, {"--param", "btl", "delta"}, "btl delta"},
};

START_TEST(mistaken_option_is_named)
{
    const char *const *arguments = mistakes[_i].arguments;
    ck_assert_str_eq(INFO(mistakes[_i].status, arguments[0], arguments[1], arguments[2]), "");
    assert_has(take_log(), mistakes[_i].error_text);
}
END_TEST

void add_info_tests(Suite *suite)
{
    TCase *tests = sandbox_case(suite, "info");
    tcase_add_checked_fixture(tests, install_three_btls, NULL);
    tcase_add_test(tests, plain_form_lists_version_files_components_parameters_and_counters);
    tcase_add_loop_test(tests, options_widen_or_narrow_the_list, 0, COUNT(choices));
    tcase_add_test(tests, parsable_form_is_that_of_ompi_info);
    tcase_add_loop_test(tests, value_cannot_forge_a_line, 0, 2);
    tcase_add_test(tests, setting_that_would_fail_a_program_fails_the_command);
    tcase_add_test(tests, every_bad_setting_is_shown_once_with_its_source);
    tcase_add_test(tests, misspelt_component_hides_no_bad_value_of_another);
    tcase_add_test(tests, setting_that_only_warns_does_not_fail_the_command);
    tcase_add_test(tests, file_that_is_no_parameter_file_is_given_up);
    tcase_add_loop_test(tests, mistaken_option_is_named, 0, COUNT(mistakes));
}
