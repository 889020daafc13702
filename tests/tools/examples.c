/* Tests of the programs in contrib/examples. */
#include "shell.h"

#include <stdlib.h>

START_TEST(the_message_arrives)
{
    ck_assert_str_eq(expect_success("message | message 'some text'")->err, "received: some text\n");
}
END_TEST

START_TEST(the_message_example_reports_a_bad_address)
{
    expect("echo nonsense | message text", 1, "address");
    expect("message text", 1, "address");
}
END_TEST

START_TEST(the_message_example_fits_in_30_lines)
{
    expect_success("test $(wc -l < \"$MCAX_TEST_SRCDIR/contrib/examples/message.c\") -le 30");
}
END_TEST

START_TEST(the_readme_shows_the_message_example_as_it_is)
{
    expect_success("cd \"$MCAX_TEST_SRCDIR\" && "
                   "sed -n '/^```c$/,/^```$/{//!p}' README.md | diff contrib/examples/message.c - >&2");
}
END_TEST

START_TEST(the_kv_cache_is_handed_over_and_no_byte_is_read_after_an_abort)
{
    setenv("MCAX_BTL_SMCUDA_USE_CMA", _i == PATH_COPY ? "false" : "true", 1);
    expect_output("kv_handover",
                  "request 1: pulled 256 pages by smcuda:mapped; every byte is right\n"
                  "request 2: aborted by the owner; no byte of the reused pages was read\n"
                  "request 3: pulled 256 pages by smcuda:mapped; every byte is right\n",
                  "");
}
END_TEST

void add_example_tests(Suite *suite)
{
    TCase *tests = add_case(suite, "examples");
    tcase_add_test(tests, the_message_arrives);
    tcase_add_test(tests, the_message_example_reports_a_bad_address);
    tcase_add_test(tests, the_message_example_fits_in_30_lines);
    tcase_add_test(tests, the_readme_shows_the_message_example_as_it_is);
    tcase_add_loop_test(tests, the_kv_cache_is_handed_over_and_no_byte_is_read_after_an_abort, 0, PATHS);
}
