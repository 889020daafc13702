/* Puts a function of the test's between the ucx btl and one call of the real UCX, to watch it, delay it or fail it. */
#ifndef CLUSTER_UCX_SHIM_H
#define CLUSTER_UCX_SHIM_H

/*
 * From now on the btl calls `replacement` instead of the function `name` of libucp. Returns the real one. The btl must
 * have loaded UCX, and no thread may be in that function.
 */
void *shim_ucx_call(const char *name, void *replacement);

#endif
