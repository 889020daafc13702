/* The library that needy.c depends on. Once it is found, it proves so by refusing to start. */
#include <mcax/component.h>

mcax_status_t driver_start(void)
{
    return mcax_fail(MCAX_UNSUPPORTED, "the driver finds no device");
}
