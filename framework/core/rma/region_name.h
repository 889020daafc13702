/* The names of a context's regions, for peers that attach HOST:PORT/NAME. A name leads to one region at a time. */
#ifndef CORE_RMA_REGION_NAME_H
#define CORE_RMA_REGION_NAME_H

#include "core/rma/region.h"

/* NULL if no region has that name. `name` need not be terminated, and has at most MAX_REGION_NAME bytes. */
const mcax_region_t *region_find_by_name(mcax_t *mcax, const char *name, size_t length);
void region_forget_names(mcax_region_t *region);
/* NULL if it has none. */
const char *region_first_name(const mcax_region_t *region);

#endif
