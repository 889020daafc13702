/* The core's declarations to the component architecture. */
#ifndef CORE_CONFIG_H
#define CORE_CONFIG_H

#include "core/util/context.h"

/* Reads the parameters into `mcax->config`, and loads and opens the components into `mcax->mca`. */
mcax_status_t config_open(mcax_t *mcax, const char *const *settings, struct log_target log_target,
                          struct rejections *rejections);

#endif
