/*
 * Works around a gap in UCX 1.13. Its ucp_put_nbx and ucp_get_nbx ignore the memory handle that they are given, and
 * register the local buffer anew for each operation, by calling uct_md_mem_reg. So that call of libucp's is redirected
 * (imports.h). During our ucp_mem_map it records the handle that each UCT memory domain returns. During our puts and
 * gets it returns the recorded one, and the uct_md_mem_dereg that follows does nothing. Every other call, such as those
 * of another user of the same UCX, passes through.
 */
#ifndef UCX_HANDLE_REUSE_H
#define UCX_HANDLE_REUSE_H

/* Call it once, when the table `ucp` has been filled. On UCX 1.13 it replaces four entries there. */
void handle_reuse_install(void *libucp);

#endif
