/*
 * Components for the tests, sound and faulty. One shared object exports them all, and a test copies it to
 * mcax_btl_<name>.so for each that it wants. They are linked into the tests as well.
 *
 * Each appends what happens to it, such as "open alpha", to the file `events` in the current folder.
 */
#ifndef SPECIMENS_H
#define SPECIMENS_H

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

/* Of the latest context to open the linked-in alpha. */
extern const struct alpha_config *alpha_config;
extern mcax_instance_t *alpha_instance;

extern const mcax_component_t mcax_btl_alpha_component, mcax_btl_beta_component, mcax_btl_futurecore_component;
extern const mcax_btl_ops_t specimen_ops;

void specimen_record(const char *event, const char *name);

#endif
