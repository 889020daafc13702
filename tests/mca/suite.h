/* The suite that tests parameters, selection and plugin loading through the public API, and its shared helpers. */
#ifndef SUITE_H
#define SUITE_H

#include "plugins/test_btls.h"
#include "sandbox.h"

#define USER_FILE "home/.mcax/params.conf"

void add_value_tests(Suite *suite);
void add_file_tests(Suite *suite);
void add_source_tests(Suite *suite);
void add_selection_tests(Suite *suite);
void add_loading_tests(Suite *suite);
void add_service_tests(Suite *suite);
void add_info_tests(Suite *suite);

/* A fixture that adds alpha as a linked-in component, so that every context has it. */
void link_alpha(void);
/* Copies the test plugin to FOLDER/mcax_btl_NAME.so, and returns that file's absolute path. */
const char *install_test_btl(const char *folder, const char *name);
/* A fixture that installs alpha, beta and gamma as plugins. */
void install_three_btls(void);

/* Opens a context, which lasts until the next is opened or the test's process ends. */
mcax_t *must_open(const char *const *settings);
void close_context(void);
/* Checks that mcax_open fails with `status`, and returns its error message. */
const char *must_fail_to_open(mcax_status_t status, const char *const *settings);

const char *value_of(mcax_t *mcax, const char *name);
const mcax_param_info_t *param_named(mcax_t *mcax, const char *name);
const mcax_component_info_t *component_named(mcax_t *mcax, const char *name);
/* The selected components in order, such as "alpha beta ". */
const char *selected(mcax_t *mcax);

#endif
