/* The texts of the errors that many calls share. */
#include "core/util/errors.h"

#include <stdarg.h>
#include <stdio.h>

mcax_status_t fail_null(const char *argument)
{
    return mcax_fail(MCAX_INVALID, "the argument `%s` must not be NULL", argument);
}

mcax_status_t fail_closing(void)
{
    return mcax_fail(MCAX_INVALID, "the context is closed or shut down; open another");
}

mcax_status_t fail_unselected(mcax_t *mcax, const char *framework, const char *need)
{
    const mcax_component_info_t *info;
    for (size_t i = 0; (info = mca_component_info(mcax->mca, i)) != NULL; i++)
        if (strcmp(info->framework, framework) == 0)
            return mcax_fail(MCAX_UNSUPPORTED, "%s, but %s is unused: %s", need, info->name, info->unused_because);
    return mcax_fail(MCAX_UNSUPPORTED, "%s, but this mcax was built with no %s component", need, framework);
}

void reason_set(struct reason *reason, const char *format, ...)
{
    if (!reason)
        return;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason->text, sizeof reason->text, format, arguments);
    va_end(arguments);
}
