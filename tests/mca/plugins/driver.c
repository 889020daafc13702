/* The library that needy.c depends on. Its one function fails with a known message, which shows that it was called. */
#include <mcax/component.h>

mcax_status_t driver_start(void)
{
    return mcax_fail(MCAX_UNSUPPORTED, "the driver finds no device");
}
