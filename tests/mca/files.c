/* Tests of the syntax and the limits of parameter files, including what editors and pasted text add to them. */
#include "suite.h"

#include <stdlib.h>
#include <uchar.h>
#include <unistd.h>

enum { MAX_FILE = 1 << 20, MAX_LINE = 8192, MAX_FILES = 32 };

static const struct {
    const char *file, *value;
} accepted[] = {
    {"btl_alpha_text = x\n", "x"},
    {"btl_alpha_text=x", "x"},
    {"\t btl_alpha_text\t=\tx \t\n", "x"},
    {"# a note\n\n  # btl_alpha_text = y\nbtl_alpha_text = x\n\n\n", "x"},
    {"btl_alpha_text = y\nbtl_alpha_text = x\n", "x"},
    {"--mca btl_alpha_text x\n", "x"},
    {"-mca btl_alpha_text 'x y' # a note\n", "x y"},
    {"--mca verbose 0 --mca btl_alpha_text x --mca btl_alpha_count -1\n", "x"},
    {"# a note\r\nbtl_alpha_text = x\r\n", "x"},
    {"# a note\rbtl_alpha_text = x\r", "x"},
    {"\ufeffbtl_alpha_text = x\n", "x"},
    {"\ufeff# one file\n\ufeffbtl_alpha_text = x\n", "x"},
    {"btl_alpha_text = \"x\"\r\n", "x"},
    {"btl_alpha_text = 'x'\n", "x"},
    {"btl_alpha_text = \u201cx\u201d\n", "x"},
    {"\u00a0btl_alpha_text\u00a0=\u00a0x\u00a0\n", "x"},
    {"btl_alpha_text = \" it's # kept \"  # a note\n", " it's # kept "},
    {"btl_alpha_text = x  # a note\n", "x"},
    {"btl_alpha_text = a#b=c d\n", "a#b=c d"},
    {"btl_alpha_text = caf\u00e9 \u00e0\n", "caf\u00e9 \u00e0"},
    {"# caf\xe9, in Latin-1\nbtl_alpha_text = x\n", "x"},
    {"btl_alpha_text =\n", ""},
    {"btl_alpha_text = # a note\n", ""},
    {"btl_alpha_text = \"\"\n", ""},
    {"BTL_Alpha_TEXT = x\n", "x"},
    {"MCAX_BTL_ALPHA_TEXT=x\n", "x"},
    {"export MCAX_BTL_ALPHA_TEXT=x\n", "x"},
    {"export MCAX_MCA_btl_alpha_text=\"x\"\n", "x"},
    {"-x MCAX_BTL_ALPHA_TEXT=x\n", "x"},
    {"--x MCAX_BTL_ALPHA_TEXT=\"x y\" -x HOME # a note\n", "x y"},
    {"-x HOME -x MCAX_BTL_ALPHA_TEXT -mca btl_alpha_text x -x HOME=/ --mca verbose 0\n", "x"},
    {"-x HOME=a b -x MCAX_MCA_btl_alpha_text=x y --mca verbose 0\r\n", "x y"},
    {"--mca btl_alpha_text x -x HOME=/\n-x HOME\n", "x"},
    {"--mca btl_alpha_text 'x' -x HOME=/\n", "x"},
    {"--mca btl_alpha_text x --mca btl_alpha_count 1 -x HOME=/ -x HOME\n", "x"},
    {"--mca btl self,alpha -x HOME=/ --mca btl_alpha_text x\n", "x"},
    {"--mca verbose 0 -x MCAX_BTL_ALPHA_TEXT=x\n", "x"},
    {"-x MCAX_BTL_ALPHA_TEXT=y\nbtl_alpha_text = x\n", "x"},
    {"btl_alpha_text = a -x B=c\n", "a -x B=c"},
    {"--mca btl_alpha_text tar -x -f a\n", "tar -x -f a"},
    {"--mca btl_alpha_text a -x b='c\n", "a -x b='c"},
    {"", "unset"},
    {" \t\r\n\n", "unset"},
};

START_TEST(file_as_people_write_it_is_read)
{
    write_file(USER_FILE, accepted[_i].file);
    ck_assert_str_eq(value_of(must_open(NULL), "btl_alpha_text"), accepted[_i].value);
    ck_assert_str_eq(take_log(), "");
}
END_TEST

static const struct {
    const char *line, *problem;
} refused[] = {
    {"btl_alpha_text x", "name = value"},
    {"btl_alpha_text: x", "name = value"},
    {"btl_alpha_text", "name = value"},
    {"= x", "name = value"},
    {"[btl]", "name = value"},
    {"; a note", "# comment"},
    {"--mca btl_alpha_text", "--mca name value"},
    {"-x", "-x NAME=value"},
    {"-x =x", "-x NAME=value"},
    {"-x NAME x", "-x NAME=value"},
    {"-x NAME=\"x", "quote is not closed"},
    {"-np 4", "name = value"},
    {"two words = %s%n", "name = value"},
    {"btl_alpha_text = \"x", "quote is not closed"},
    {"btl_alpha_text = 'x' y", "may follow a quoted value"},
};

START_TEST(any_other_line_fails_with_file_and_line)
{
    write_file(USER_FILE, format("# one\r\n\r\n%s\r\nverbose = 0\r\n", refused[_i].line));
    assert_has(must_fail_to_open(MCAX_INVALID, NULL), format("%s:3: ", in_sandbox(USER_FILE)), refused[_i].problem,
               refused[_i].line);
}
END_TEST

static const struct {
    const char *name, *value;
} read_by_first_release[] = {
    {"btl_alpha_text", "a -x HOME=/"},
    {"btl_alpha_folder", "/a -x HOME"},
    {"btl", "^alpha -x HOME=/"},
};

START_TEST(value_that_took_in_an_x_option_keeps_it_and_warns)
{
    const char *name = read_by_first_release[_i].name, *value = read_by_first_release[_i].value;
    write_file(USER_FILE, format("--mca %s %s --mca verbose 0\n", name, value));
    ck_assert_str_eq(value_of(must_open(NULL), name), value);
    assert_has(take_log(), "warning", name, "params.conf:1", "includes the -x", "quotes");
}
END_TEST

START_TEST(tune_file_sets_no_variable_and_says_so)
{
    write_file("job.tune", "-x MCAX_BTL_ALPHA_COUNT=2 -x MCAX_BTL_ALPHA_SIZE=2k\n-x Some_Name=1 -x OTHER -x HOME=/\n");
    setenv("MCAX_BTL_ALPHA_SIZE", "1k", 1);
    mcax_t *mcax = must_open(LIST("param_files=job.tune"));
    ck_assert_str_eq(param_named(mcax, "btl_alpha_count")->source, "file (job.tune:1)");
    ck_assert_str_eq(value_of(mcax, "btl_alpha_size"), "1024");
    ck_assert_ptr_null(getenv("Some_Name"));
    const char *log = take_log();
    assert_has(log, "warning: -x Some_Name, from file (job.tune:2), has no effect", "mpirun --tune");
    ck_assert_int_eq(occurrences(log, "\n"), 1);
}
END_TEST

START_TEST(utf16_is_refused_with_the_remedy)
{
    static const char16_t text[] = u"\ufeffverbose = 1\r\n";
    write_bytes(USER_FILE, text, sizeof(text) - sizeof(text[0]));
    assert_has(must_fail_to_open(MCAX_INVALID, NULL), "params.conf:1", "UTF-16", "save it as UTF-8");
}
END_TEST

START_TEST(line_is_read_up_to_its_limit)
{
    const char *name = "btl_alpha_text=", *value = repeat("x", MAX_LINE - strlen(name));
    write_file(USER_FILE, format("%s%s\r\n", name, value));
    ck_assert(strcmp(value_of(must_open(NULL), "btl_alpha_text"), value) == 0);

    write_file(USER_FILE, format("\n%s%sx\n", name, value));
    assert_has(must_fail_to_open(MCAX_NO_RESOURCE, NULL), "params.conf:2", "limit of 8192 bytes");
}
END_TEST

START_TEST(file_is_read_up_to_its_limit)
{
    const char *full = format("%sverbose    = -1\n", repeat("verbose     = 0\n", MAX_FILE / 16 - 1));
    ck_assert_uint_eq(strlen(full), MAX_FILE);
    write_file(USER_FILE, full);
    ck_assert_str_eq(value_of(must_open(NULL), "verbose"), "-1");

    write_file(USER_FILE, format("%s\n", full));
    assert_has(must_fail_to_open(MCAX_NO_RESOURCE, NULL), "params.conf", "limit of 1048576 bytes");
}
END_TEST

START_TEST(endless_file_is_refused)
{
    assert_has(must_fail_to_open(MCAX_NO_RESOURCE, LIST("param_files=/dev/zero")), "/dev/zero", "limit");
}
END_TEST

START_TEST(files_are_read_up_to_their_limit)
{
    write_file("a", "");
    must_open(LIST(format("param_files=%s", repeat("a,", MAX_FILES))));
    assert_has(must_fail_to_open(MCAX_NO_RESOURCE, LIST(format("param_files=%s", repeat("a,", MAX_FILES + 1)))),
               "limit of 32", "param_files");
}
END_TEST

START_TEST(named_file_may_be_a_pipe)
{
    int ends[2];
    ck_assert(pipe(ends) == 0 && write(ends[1], "btl_alpha_count=3", 17) == 17 && close(ends[1]) == 0);
    mcax_t *mcax = must_open(LIST(format("param_files=/proc/self/fd/%d", ends[0])));
    ck_assert_str_eq(value_of(mcax, "btl_alpha_count"), "3");
}
END_TEST

START_TEST(named_file_may_have_spaces_and_accents_in_its_path)
{
    write_file("my caf\u00e9/job (1).conf", "btl_alpha_count = 3");
    write_file(USER_FILE, "param_files = my caf\u00e9/job (1).conf  # a note\n");
    ck_assert_str_eq(value_of(must_open(NULL), "btl_alpha_count"), "3");
}
END_TEST

static mcax_t *open_with_real_plugins(const char *file)
{
    const char *path = format("component_path=%s", in_build("components/smcuda/.libs"));
    return must_open(LIST(path, format("param_files=%s", file)));
}

START_TEST(sample_file_changes_nothing_as_it_stands)
{
    mcax_t *mcax = open_with_real_plugins(in_source("contrib/mcax-params.conf"));
    const mcax_param_info_t *param;
    for (size_t i = 0; (param = mcax_param_info(mcax, i)); i++)
        assert_lacks(param->source, "file (");
}
END_TEST

/* In the sample, a comment begins with "# ", and a disabled setting with "#" and no space. */
START_TEST(each_setting_of_the_sample_file_works)
{
    const char *sample = in_source("contrib/mcax-params.conf");
    write_file("uncommented", run(0, LIST("sed", "-n", "s/^#\\([a-z]\\)/\\1/p", sample)));
    mcax_t *mcax = open_with_real_plugins("uncommented");

    int from_file = 0, lines = occurrences(read_file("uncommented"), "\n");
    const mcax_param_info_t *param;
    for (size_t i = 0; (param = mcax_param_info(mcax, i)); i++)
        from_file += occurrences(param->source, "file (uncommented:");
    /* Leave out component_path, which the call overrides, and the settings of a component that was not built. */
    lines -= occurrences(read_file("uncommented"), "component_path");
    if (!strstr(selected(mcax), "smcuda"))
        lines -= occurrences(read_file("uncommented"), "btl_smcuda_");

    ck_assert_int_gt(lines, 0);
    ck_assert_int_eq(from_file, lines);

    /* The sample turns the log on. With it off again only warnings are logged, and there must be none. */
    assert_has(take_log(), "using btl");
    setenv("MCAX_VERBOSE", "0", 1);
    open_with_real_plugins("uncommented");
    ck_assert_str_eq(take_log(), "");
}
END_TEST

void add_file_tests(Suite *suite)
{
    TCase *tests = sandbox_case(suite, "files");
    tcase_add_checked_fixture(tests, link_alpha, close_context);
    tcase_add_loop_test(tests, file_as_people_write_it_is_read, 0, COUNT(accepted));
    tcase_add_loop_test(tests, any_other_line_fails_with_file_and_line, 0, COUNT(refused));
    tcase_add_loop_test(tests, value_that_took_in_an_x_option_keeps_it_and_warns, 0, COUNT(read_by_first_release));
    tcase_add_test(tests, tune_file_sets_no_variable_and_says_so);
    tcase_add_test(tests, utf16_is_refused_with_the_remedy);
    tcase_add_test(tests, line_is_read_up_to_its_limit);
    tcase_add_test(tests, file_is_read_up_to_its_limit);
    tcase_add_test(tests, endless_file_is_refused);
    tcase_add_test(tests, files_are_read_up_to_their_limit);
    tcase_add_test(tests, named_file_may_be_a_pipe);
    tcase_add_test(tests, named_file_may_have_spaces_and_accents_in_its_path);
    tcase_add_test(tests, sample_file_changes_nothing_as_it_stands);
    tcase_add_test(tests, each_setting_of_the_sample_file_works);
}
