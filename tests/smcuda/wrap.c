/* Loads the built smcuda plugin for wrapping, and runs a test. */
#include "wrap.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

const mcax_btl_ops_t *real_ops;

mcax_btl_ops_t *wrap_smcuda(void)
{
    static mcax_btl_ops_t ops;
    static mcax_component_t component;
    const char *build_dir = getenv("MCAX_TEST_BUILDDIR");
    ck_assert_msg(build_dir, "MCAX_TEST_BUILDDIR is not set; run this test through `make check`");
    char folder[2048], path[4096];
    (void)snprintf(folder, sizeof folder, "%s/components/smcuda/.libs", build_dir);
    (void)snprintf(path, sizeof path, "%s/mcax_btl_smcuda.so", folder);
    /* Leaves out the other plugins. */
    setenv("MCAX_COMPONENT_PATH", folder, 1);

    void *plugin = dlopen(path, RTLD_NOW);
    ck_assert_msg(plugin, "%s", dlerror());
    const mcax_component_t *real = dlsym(plugin, "mcax_btl_smcuda_component");
    ck_assert_ptr_nonnull(real);
    real_ops = real->ops;
    ops = *real_ops;
    component = *real;
    component.ops = &ops;
    OK(mcax_add_component(&component));
    return &ops;
}

int run_test(const char *name, const TTest *test)
{
    Suite *suite = suite_create("smcuda");
    TCase *tcase = tcase_create(name);
    tcase_set_timeout(tcase, 60);
    tcase_add_test(tcase, test);
    suite_add_tcase(suite, tcase);

    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
