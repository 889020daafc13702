/* What the tests in this folder share: the real smcuda plugin, with a table of operations that a test may change. */
#ifndef SMCUDA_WRAP_H
#define SMCUDA_WRAP_H

#include <check.h>
#include <mcax/btl.h>

#define OK(call) ck_assert_msg((call) == MCAX_OK, "%s: %.1500s", #call, mcax_last_error())

/* The plugin's own operations, from wrap_smcuda on. */
extern const mcax_btl_ops_t *real_ops;

/* Adds a copy of the plugin, which outranks it, and returns the copy's table. Change that before mcax_open. */
mcax_btl_ops_t *wrap_smcuda(void);

/* Runs one test, and returns the program's exit status. */
int run_test(const char *name, const TTest *test);

#endif
