/* The installation's folders. They are found relative to libmcax's own path, so an installation can be moved. */
#ifndef MCA_INSTALL_H
#define MCA_INSTALL_H

#include "mca/arena.h"

/* Absolute paths. The folders need not exist. */
struct install {
    const char *etc, *plugins;
};

mcax_status_t install_locate(struct arena *arena, struct install *install);

#endif
