/*
 * The launch framework: finds peers by rank, through the launcher that started the job, such as mpirun or srun. A
 * context selects at most one launch component.
 *
 *   Threads  Any thread may call these operations, several at once, without the context's lock. They may block.
 *   Errors   An operation fails with `return mcax_fail(status, ...)`, and that error message reaches the user.
 */
#ifndef MCAX_LAUNCH_H
#define MCAX_LAUNCH_H

#include <mcax/component.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MCAX_LAUNCH_ABI 1
#define MCAX_LAUNCH_COMPONENT(name) MCAX_COMPONENT("launch", MCAX_LAUNCH_ABI, name)

/* Both operations are required. */
typedef struct {
    uint32_t size; /* sizeof(mcax_launch_ops_t) */

    /*
     * Publishes this context's `address`, waits until every rank has published its own, and gives this process's rank
     * and the job's size. `address` stays valid as long as the module. After MCAX_TIMEOUT, a later call continues the
     * same wait. After MCAX_OK, a later call returns the same rank and size.
     */
    mcax_status_t (*join)(void *module, const char *address, int timeout_ms, uint32_t *rank, uint32_t *size);
    /*
     * Gives the address that `rank` published, in memory from malloc that the caller frees. Returns MCAX_INVALID if
     * `join` has not succeeded yet, or if the job has no such rank.
     */
    mcax_status_t (*look_up)(void *module, uint32_t rank, int timeout_ms, char **address);
} mcax_launch_ops_t;

#ifdef __cplusplus
}
#endif

#endif
