/* The installation's folders, found from where the library lies, so that a moved tree works. */
#ifndef MCA_INSTALL_H
#define MCA_INSTALL_H

#include "mca/arena.h"

/* Absolute paths. The folders need not exist. */
struct install {
    const char *etc, *plugins;
};

mcax_status_t install_locate(struct arena *arena, struct install *install);

#endif
