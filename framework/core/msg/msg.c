/* The errors for the arguments that all calls on messages share. */
#include "core/msg/msg.h"

mcax_status_t msg_fail_arguments(const mcax_t *mcax, uint64_t tag, size_t size)
{
    if (mcax && tag == UINT64_MAX)
        return mcax_fail(MCAX_INVALID, "the tag UINT64_MAX is reserved; use any other");
    if (mcax && size > PTRDIFF_MAX)
        return mcax_fail(MCAX_INVALID, "no buffer has %zu bytes; was a negative number passed as its size?", size);
    return fail_null(mcax ? "data" : "mcax");
}
