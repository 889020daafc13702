/*
 * The btl components that the tests use, both valid and faulty. One shared object exports them all, and a test copies
 * it to mcax_btl_<name>.so for each component that it wants. They are linked into the test program as well.
 *
 * Each component appends its events, such as "open alpha", to the file `events` in the current folder.
 */
#ifndef TEST_BTLS_H
#define TEST_BTLS_H

#include <mcax/btl.h>

/* One parameter of each type. */
struct alpha_config {
    bool flag;
    int count, mode;
    size_t size, window;
    int64_t delay;
    const char *text, *folder;
    const char *const *search;
};

/* The configuration and the instance of the linked-in alpha, in the context that opened it last. */
extern const struct alpha_config *alpha_config;
extern mcax_instance_t *alpha_instance;

extern const mcax_component_t mcax_btl_alpha_component, mcax_btl_beta_component, mcax_btl_futurecore_component;
extern const mcax_btl_ops_t test_btl_ops;

void record_event(const char *event, const char *name);

#endif
