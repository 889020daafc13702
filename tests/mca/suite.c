/* The MCA suite's main function, and the helpers that suite.h declares. */
#include "suite.h"

static mcax_t *context;

void link_alpha(void)
{
    ck_assert_int_eq(mcax_add_component(&mcax_btl_alpha_component), MCAX_OK);
}

const char *install_test_btl(const char *folder, const char *name)
{
    const char *path = in_sandbox(format("%s/mcax_btl_%s.so", folder, name));
    copy_file(in_build("tests/mca/plugins/.libs/test_btls.so"), path);
    return path;
}

void install_three_btls(void)
{
    install_test_btl("plugins", "alpha");
    install_test_btl("plugins", "beta");
    install_test_btl("plugins", "gamma");
}

void close_context(void)
{
    ck_assert_int_eq(mcax_close(context, MCAX_FOREVER), MCAX_OK);
    context = NULL;
}

mcax_t *must_open(const char *const *settings)
{
    close_context();
    ck_assert_msg(mcax_open(settings, &context) == MCAX_OK, "%.1500s", mcax_last_error());
    return context;
}

const char *must_fail_to_open(mcax_status_t status, const char *const *settings)
{
    close_context();
    ck_assert_str_eq(mcax_status_name(mcax_open(settings, &context)), mcax_status_name(status));
    context = NULL;
    return format("%s", mcax_last_error());
}

const char *value_of(mcax_t *mcax, const char *name)
{
    const char *value = NULL;
    ck_assert_msg(mcax_get_param(mcax, name, &value) == MCAX_OK, "%s", mcax_last_error());
    return value;
}

const mcax_param_info_t *param_named(mcax_t *mcax, const char *name)
{
    const mcax_param_info_t *param;
    for (size_t i = 0; (param = mcax_param_info(mcax, i)) && strcmp(param->name, name) != 0; i++)
        continue;
    ck_assert_msg(param, "%s is not listed", name);
    return param;
}

const mcax_component_info_t *component_named(mcax_t *mcax, const char *name)
{
    const mcax_component_info_t *component;
    for (size_t i = 0; (component = mcax_component_info(mcax, i)) && strcmp(component->name, name) != 0; i++)
        continue;
    ck_assert_msg(component, "%s is not listed", name);
    return component;
}

const char *selected(mcax_t *mcax)
{
    const char *names = "";
    const mcax_component_info_t *component;
    for (size_t i = 0; (component = mcax_component_info(mcax, i)); i++)
        if (!component->unused_because)
            names = format("%s%s ", names, component->name);
    return names;
}

int main(void)
{
    Suite *suite = suite_create("mca");
    add_value_tests(suite);
    add_file_tests(suite);
    add_source_tests(suite);
    add_selection_tests(suite);
    add_loading_tests(suite);
    add_service_tests(suite);
    add_info_tests(suite);
    return sandbox_run_suite(suite);
}
