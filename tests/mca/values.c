/* Tests of the accepted and the refused ways to write a value of each type. */
#include "suite.h"

#include <pwd.h>
#include <unistd.h>

static const struct {
    const char *param, *written, *value;
} accepted[] = {
    {"flag", "on", "true"},
    {"flag", "off", "false"},
    {"flag", "yes", "true"},
    {"flag", "no", "false"},
    {"flag", "TRUE", "true"},
    {"flag", "False", "false"},
    {"flag", "enabled", "true"},
    {"flag", "disabled", "false"},
    {"flag", "1", "true"},
    {"flag", "0", "false"},

    {"size", "4k", "4096"},
    {"size", "4KB", "4096"},
    {"size", "4 KiB", "4096"},
    {"size", "4\u00a0KiB", "4096"},
    {"size", "1.5m", "1572864"},
    {"size", "2G", "2147483648"},
    {"size", "1t", "1099511627776"},
    {"size", "0x10", "16"},
    {"size", "0X1b", "27"},
    {"size", "010", "10"},
    {"size", "0", "0"},
    {"size", " +64 bytes ", "64"},
    {"size", ".5k", "512"},
    {"size", "4096.0", "4096"},
    {"size", "0.0009765625k", "1"},
    {"size", "1.500000000000000000000000k", "1536"},
    {"size", "18446744073709551615", "18446744073709551615"},
    {"window", "64", "64"},
    {"window", "16m", "16777216"},

    {"count", "010", "10"},
    {"count", "-100", "-100"},
    {"count", "-0", "0"},
    {"count", "0x7fffffff", "2147483647"},
    {"count", "4k", "4096"},

    {"delay", "200ms", "200ms"},
    {"delay", "5s", "5s"},
    {"delay", "2min", "2min"},
    {"delay", "5", "5s"},
    {"delay", "0.25", "250ms"},
    {"delay", "1.5 H", "90min"},
    {"delay", "20\u00b5s", "20us"},
    {"delay", "7ns", "7ns"},
    {"delay", "30 seconds", "30s"},
    {"delay", "0", "0"},

    {"mode", "Native", "native"},
    {"text", "100%s %n = $(x)", "100%s %n = $(x)"},
    {"text", "", ""},
    {"folder", "/a:b,c", "/a:b,c"},
    {"folder", "~other/x", "~other/x"},
    {"search", " /a , /b c::/d,", "/a:/b c:/d"},
};

START_TEST(value_is_read_exactly)
{
    const char *name = format("btl_alpha_%s", accepted[_i].param);
    mcax_t *mcax = must_open(LIST(format("%s=%s", name, accepted[_i].written)));
    ck_assert_str_eq(value_of(mcax, name), accepted[_i].value);

    mcax = must_open(LIST(format("%s=%s", name, accepted[_i].value)));
    ck_assert_str_eq(value_of(mcax, name), accepted[_i].value);
    ck_assert_str_eq(take_log(), "");
}
END_TEST

static const struct {
    const char *param, *written, *problem, *allowed;
} refused[] = {
    {"size", "abc", "not a number", "a size"},
    {"size", "12abc", "not a number", "k, m, g"},
    {"size", "1,000", "not a number", "a size"},
    {"size", "1 000", "not a number", "a size"},
    {"size", "1.000", "ambiguous", "a size"},
    {"size", "1e3", "not a number", "a size"},
    {"size", "", "not a number", "a size"},
    {"size", "k", "not a number", "a size"},
    {"size", "0x", "not a number", "a size"},
    {"size", "-1", "out of range", "0 or more"},
    {"size", "18446744073709551616", "out of range", "a size"},
    {"size", "16777216t", "out of range", "a size"},
    {"size", "0x10000000000000000", "out of range", "a size"},
    {"size", "1.1k", "not a whole number", "a size"},
    {"window", "63", "out of range", "from 64 to 16m"},
    {"window", "16777217", "out of range", "from 64 to 16m"},
    {"count", "-101", "out of range", "from -100 to 2147483647"},
    {"count", "2147483648", "out of range", "from -100 to 2147483647"},
    {"count", "1.5", "not a whole number", "a whole number"},
    {"count", "--1", "not a number", "a whole number"},
    {"delay", "5m", "not a number with a known unit", "ms, s, min"},
    {"delay", "-1s", "out of range", "0 or more"},
    {"delay", "9223372037s", "out of range", "a duration"},
    {"flag", "maybe", "neither", "true or false"},
    {"flag", "2", "neither", "true or false"},
    {"flag", "", "neither", "true or false"},
    {"mode", "nat", "not among", "auto,native,messages"},
    {"priority", "high", "not a number", "a whole number"},
};

START_TEST(bad_value_fails_with_name_value_source_and_what_is_allowed)
{
    const char *name = format("btl_alpha_%s", refused[_i].param);
    write_file(USER_FILE, format("\n%s = %s\n", name, refused[_i].written));
    assert_has(must_fail_to_open(MCAX_INVALID, NULL), name, format("\"%s\"", refused[_i].written),
               format("file (%s:2)", in_sandbox(USER_FILE)), refused[_i].problem, "allowed", refused[_i].allowed);
}
END_TEST

static const struct {
    const char *name, *written, *value;
    const char *advice; /* NULL if it must not warn */
} bare_numbers[] = {
    {"spin_time", "50", "50s", "means 50 seconds, where the default is 200us; write the unit, as in 50us or 50s"},
    {"spin_time", "0.5", "500ms", "0.5us"},
    {"spin_time", "0.001", "1ms", NULL},
    {"spin_time", "0", "0", NULL},
    {"spin_time", "50s", "50s", NULL},
    {"progress_lease", "1", "1s", "1ms"},
    {"backlog_patience", "20", "20s", "20ms"},
    {"connect_timeout", "5000", "5000s", "5000ms"},
    {"connect_timeout", "60", "1min", NULL},
    {"peer_timeout", "3600", "1h", NULL},
    {"eager_budget", "64", "64", "means 64 bytes, where the default is 4m; write the unit, as in 64m or 64b"},
    {"eager_budget", "512", "512", "512k"},
    {"eager_budget", "64b", "64", NULL},
    {"eager_budget", "4096", "4096", NULL},
    {"eager_budget", "0", "0", NULL},
};

START_TEST(number_without_a_unit_keeps_its_meaning_and_warns_if_implausible)
{
    const char *name = bare_numbers[_i].name;
    setenv(format("MCAX_%s", name), bare_numbers[_i].written, 1);
    ck_assert_str_eq(value_of(must_open(NULL), name), bare_numbers[_i].value);
    if (bare_numbers[_i].advice)
        assert_has(take_log(), "warning", name, "environment", bare_numbers[_i].advice);
    else
        ck_assert_str_eq(take_log(), "");
}
END_TEST

START_TEST(component_receives_each_type_in_its_field)
{
    must_open(LIST("btl_alpha_flag=off", "btl_alpha_count=-5", "btl_alpha_size=5g", "btl_alpha_delay=2min",
                   "btl_alpha_mode=messages", "btl_alpha_text=some words", "btl_alpha_search=/a,/b"));
    ck_assert(!alpha_config->flag);
    ck_assert_int_eq(alpha_config->count, -5);
    ck_assert_uint_eq(alpha_config->size, UINT64_C(5) << 30);
    ck_assert_int_eq(alpha_config->delay, INT64_C(120000000000));
    ck_assert_int_eq(alpha_config->mode, 2);
    ck_assert_str_eq(alpha_config->text, "some words");
    ck_assert_str_eq(alpha_config->search[0], "/a");
    ck_assert_str_eq(alpha_config->search[1], "/b");
    ck_assert_ptr_null(alpha_config->search[2]);
}
END_TEST

START_TEST(defaults_are_parsed_and_described_from_the_table)
{
    const mcax_param_info_t *size = param_named(must_open(NULL), "btl_alpha_size");
    ck_assert_uint_eq(alpha_config->size, 16384);
    ck_assert_str_eq(alpha_config->folder, "");
    ck_assert_ptr_null(alpha_config->search[0]);
    ck_assert_str_eq(format("%s %s %s %s %s %s %d %s", size->framework, size->component, size->type, size->value,
                            size->default_text, size->source, size->level, size->help),
                     "btl alpha size 16384 16k default 4 A size.");
}
END_TEST

START_TEST(tilde_is_expanded_in_every_path)
{
    const char *home = in_sandbox("home");
    mcax_t *mcax = must_open(LIST("btl_alpha_folder=~/f", "btl_alpha_search=~/a:~/b, ~,/c/~/d"));
    ck_assert_str_eq(alpha_config->folder, format("%s/f", home));
    ck_assert_str_eq(value_of(mcax, "btl_alpha_search"), format("%s/a:%s/b:%s:/c/~/d", home, home, home));
}
END_TEST

START_TEST(tilde_without_home_is_the_accounts_folder)
{
    unsetenv("HOME");
    const struct passwd *account = getpwuid(getuid());
    const char *const *settings = LIST("btl_alpha_folder=~/f");
    if (account)
        ck_assert_str_eq(value_of(must_open(settings), "btl_alpha_folder"), format("%s/f", account->pw_dir));
    else
        assert_has(must_fail_to_open(MCAX_INVALID, settings), "HOME is not set");
}
END_TEST

void add_value_tests(Suite *suite)
{
    TCase *tests = sandbox_case(suite, "values");
    tcase_add_checked_fixture(tests, link_alpha, close_context);
    tcase_add_loop_test(tests, value_is_read_exactly, 0, COUNT(accepted));
    tcase_add_loop_test(tests, bad_value_fails_with_name_value_source_and_what_is_allowed, 0, COUNT(refused));
    tcase_add_loop_test(tests, number_without_a_unit_keeps_its_meaning_and_warns_if_implausible, 0,
                        COUNT(bare_numbers));
    tcase_add_test(tests, component_receives_each_type_in_its_field);
    tcase_add_test(tests, defaults_are_parsed_and_described_from_the_table);
    tcase_add_test(tests, tilde_is_expanded_in_every_path);
    tcase_add_test(tests, tilde_without_home_is_the_accounts_folder);
}
