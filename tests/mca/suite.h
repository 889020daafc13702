/* Parameters, selection and loading, as an application meets them through the public API. */
#ifndef SUITE_H
#define SUITE_H

#include "plugins/specimens.h"
#include "sandbox.h"

#define USER_FILE "home/.mcax/params.conf"

void add_value_tests(Suite *suite);
void add_file_tests(Suite *suite);
void add_source_tests(Suite *suite);
void add_selection_tests(Suite *suite);
void add_loading_tests(Suite *suite);
void add_service_tests(Suite *suite);
void add_info_tests(Suite *suite);

/* A fixture: every context has the linked-in alpha. */
void link_alpha(void);
/* Copies the specimens to FOLDER/mcax_btl_NAME.so, and gives that absolute path. */
const char *install_specimen(const char *folder, const char *name);
/* A fixture: alpha, beta and gamma are plugins. */
void install_three(void);

/* Opens a context, which lasts until the next is opened or the test's process ends. */
mcax_t *must_open(const char *const *settings);
void close_context(void);
/* Gives the reason why no context opens. */
const char *must_refuse(mcax_status_t status, const char *const *settings);

const char *value_of(mcax_t *mcax, const char *name);
const mcax_param_info_t *param_named(mcax_t *mcax, const char *name);
const mcax_component_info_t *component_named(mcax_t *mcax, const char *name);
/* The selected components in order, such as "alpha beta ". */
const char *selected(mcax_t *mcax);

#endif
