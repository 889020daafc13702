/*
 * The launch framework: the one component that finds peers by rank, through the launcher that started the job.
 *
 * Threads   Any thread may call these, several at once, without the context's lock. They may block.
 * Errors    Return mcax_fail(...): the sentence reaches the user.
 */
#ifndef MCAX_LAUNCH_H
#define MCAX_LAUNCH_H

#include <mcax/component.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MCAX_LAUNCH_ABI 1
#define MCAX_LAUNCH_COMPONENT(name) MCAX_COMPONENT("launch", MCAX_LAUNCH_ABI, name)

/* Both are required. */
typedef struct {
    uint32_t size;

    /*
     * Publishes `address`, which lives as long as the module, and waits until every rank has. After MCAX_TIMEOUT a
     * later call goes on waiting; after MCAX_OK it gives the same answer.
     */
    mcax_status_t (*join)(void *module, const char *address, int timeout_ms, uint32_t *rank, uint32_t *size);
    /* What that rank published, for the caller to free. MCAX_INVALID before the join, or for no such rank. */
    mcax_status_t (*look_up)(void *module, uint32_t rank, int timeout_ms, char **address);
} mcax_launch_ops_t;

#ifdef __cplusplus
}
#endif

#endif
