/* Says who keeps a revoked region from being freed. */
#ifndef CORE_RMA_HOLDERS_H
#define CORE_RMA_HOLDERS_H

#include "core/rma/region.h"

/* The failure of an mcax_deregister whose wait has timed out. Returns MCAX_TIMEOUT. */
mcax_status_t holders_fail(const mcax_region_t *region) __attribute__((cold));
/* The `describe` hook of mcax_revoke's operation. */
void holders_describe_revocation(const struct op *op, struct op_description *description);

#endif
