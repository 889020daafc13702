/* Tests of what every subcommand shares: help, usage errors, --mca, and the escaping of error messages. */
#include "shell.h"

#include <mcax.h>
#include <stdlib.h>

START_TEST(help_goes_to_standard_output)
{
    static const char *const helps[][2] = {
        {"mcax --help", "--mca NAME VALUE"},       {"mcax -h", "  bench  "},           {"mcax serve --help", "--keep"},
        {"mcax fetch -h", "fetch [--gpu] OUTPUT"}, {"mcax bench --help", "  pages  "},
    };
    for (size_t i = 0; i < sizeof helps / sizeof *helps; i++) {
        const struct job *job = expect_success(helps[i][0]);
        expect_text(job->out, helps[i][1]);
        ck_assert_str_eq(job->err, "");
    }
}
END_TEST

START_TEST(the_version_is_the_librarys)
{
    setenv("VERSION", mcax_version(), 1);
    expect_success("test \"$(mcax --version)\" = \"mcax $VERSION\"");
}
END_TEST

START_TEST(bad_usage_exits_with_2_and_names_the_mistake)
{
    static const char *const mistakes[][2] = {
        {"mcax", "name a command"},
        {"mcax sevre", "unknown command 'sevre'"},
        {"mcax --keep", "unknown option '--keep'"},
        {"mcax serve", "name one FILE"},
        {"mcax serve a b", "name one FILE"},
        {"mcax serve a --kepp", "unknown option '--kepp'; see 'mcax serve --help'"},
        {"mcax serve --keep -xy a", "unknown option '-x'"},
        {"mcax fetch", "name one OUTPUT"},
        {"mcax bench latencies", "unknown group 'latencies'"},
        {"mcax bench --mca btl", "--mca takes a name and a value"},
        {"mcax --mca btl=smcuda serve a", "--mca takes a name and a value"},
    };
    for (size_t i = 0; i < sizeof mistakes / sizeof *mistakes; i++)
        ck_assert_str_eq(expect(mistakes[i][0], 2, mistakes[i][1])->out, "");
}
END_TEST

START_TEST(settings_are_accepted_before_and_after_the_subcommand)
{
    expect_success("touch in");
    expect("mcax --mca btl_smcuda_eager_limit lots serve in", 1, "lots");
    expect("mcax serve in --mca btl_smcuda_eager_limit lots", 1, "lots");
    expect("mcax fetch --mca btl_smcuda_eager_limit lots out", 1, "lots");
}
END_TEST

START_TEST(a_double_dash_ends_the_options)
{
    expect_output("echo text > ./--mca; mcax serve -- --mca | mcax fetch -- --help && cat ./--help", "text\n", "");
}
END_TEST

START_TEST(control_characters_in_names_are_escaped)
{
    expect("mcax serve $'\\e[2J%n\\n\\x9b'", 1, "'\\x1b[2J%n\\x0a\\x9b'");
    expect("mcax serve $'--\\e[2J'", 2, "'--\\x1b[2J'");
    expect("touch in; mcax serve in | mcax fetch $'\\e[2J%s' && test -f $'\\e[2J%s'", 0, "'\\x1b[2J%s'");
    expect("LC_ALL=C.UTF-8 mcax serve $'caf\\xc3\\xa9\\xc2\\x9b'", 1, "'caf\xc3\xa9\\xc2\\x9b'");
}
END_TEST

START_TEST(output_that_cannot_be_written_is_a_failure)
{
    expect("mcax --version > /dev/full", 1, "cannot write to standard output: No space left");
}
END_TEST

void add_command_tests(Suite *suite)
{
    TCase *tests = add_case(suite, "command");
    tcase_add_test(tests, help_goes_to_standard_output);
    tcase_add_test(tests, the_version_is_the_librarys);
    tcase_add_test(tests, bad_usage_exits_with_2_and_names_the_mistake);
    tcase_add_test(tests, settings_are_accepted_before_and_after_the_subcommand);
    tcase_add_test(tests, a_double_dash_ends_the_options);
    tcase_add_test(tests, control_characters_in_names_are_escaped);
    tcase_add_test(tests, output_that_cannot_be_written_is_a_failure);
}
