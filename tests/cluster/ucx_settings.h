/* Shows a test the settings with which the ucx btl starts UCX. */
#ifndef CLUSTER_UCX_SETTINGS_H
#define CLUSTER_UCX_SETTINGS_H

#include <stdbool.h>

/* Call it after the btl has loaded UCX, and before the first peer. */
void record_ucx_settings(void);
/*
 * Whether ucp_config_print ended a line with `line` at the first start. It shows every setting of UCX's upper layer,
 * such as "UCX_TLS=all", and those of the transports that the btl has changed, such as "TCP_CONN_NB=y".
 */
bool has_ucx_setting(const char *line);
void expect_ucx_setting(const char *line);
/* The minor number of the release of UCX that the btl has loaded. */
unsigned ucx_minor_version(void);

#endif
