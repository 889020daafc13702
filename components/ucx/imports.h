/*
 * Makes one of UCX's libraries call functions of ours in place of some that it imports. That changes one pointer for
 * each function in the library's global offset table, and no code; the rest of the process is not affected.
 */
#ifndef UCX_IMPORTS_H
#define UCX_IMPORTS_H

#include <stdbool.h>

struct import {
    const char *name;
    void *function;
};

/* `member` is any function of the library to change, or NULL to do nothing. `replacements` ends with a NULL name. */
void redirect_imports(const void *member, const struct import *replacements);
/* Whether this is the code of a library that has been changed. It takes no lock. */
bool is_in_redirected_library(const void *code);

#endif
