/* Runs the tests of the mcax command and the examples. */
#include "shell.h"

#include <err.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { DEADLINE_SECONDS = 120 };

static void enter_empty_folder(void)
{
    char name[] = "XXXXXX";
    ck_assert_ptr_nonnull(mkdtemp(name));
    ck_assert_int_eq(chdir(name), 0);
    umask(S_IWGRP | S_IWOTH);
    use_path(PATH_DEFAULT);
}

TCase *add_case(Suite *suite, const char *name)
{
    TCase *tests = tcase_create(name);
    tcase_set_timeout(tests, DEADLINE_SECONDS);
    tcase_add_checked_fixture(tests, enter_empty_folder, NULL);
    suite_add_tcase(suite, tests);
    return tests;
}

static void put_build_on_path(const char *build)
{
    char *path;
    if (asprintf(&path, "%1$s/framework/tools:%1$s/contrib/examples:%1$s/tests/tools:%2$s", build, getenv("PATH")) < 0)
        errx(EXIT_FAILURE, "out of memory");
    setenv("PATH", path, 1);
    free(path);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    return remove(path);
}

int main(void)
{
    const char *build = getenv("MCAX_TEST_BUILDDIR");
    if (!build)
        errx(EXIT_FAILURE, "run this through 'make check'");
    put_build_on_path(build);
    setenv("LC_ALL", "C", 1);

    char scratch[PATH_MAX];
    snprintf(scratch, sizeof scratch, "%s/tests/tools/scratch-XXXXXX", build);
    if (!mkdtemp(scratch) || chdir(scratch) < 0)
        err(EXIT_FAILURE, "cannot make %s", scratch);

    Suite *suite = suite_create("tools");
    add_command_tests(suite);
    add_transfer_tests(suite);
    add_serve_tests(suite);
    add_fetch_failure_tests(suite);
    add_folder_tests(suite);
    add_lying_server_tests(suite);
    add_name_tests(suite);
    add_open_mpi_file_tests(suite);
    add_bench_tests(suite);
    add_example_tests(suite);

    SRunner *runner = srunner_create(suite);
    srunner_set_fork_status(runner, CK_FORK);
    srunner_run_all(runner, CK_ENV);
    int failures = srunner_ntests_failed(runner);
    srunner_free(runner);

    if (nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS) != 0)
        err(EXIT_FAILURE, "cannot remove %s", scratch);
    return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
