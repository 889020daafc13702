/* Fault injection: makes one allocation or system call in libmcax or its plugins fail. */
#ifndef FAULTS_INJECT_H
#define FAULTS_INJECT_H

#include <stdbool.h>
#include <stdint.h>

/* A sanitizer's runtime calls some wrapped functions before it is initialised, so they must not be instrumented. */
#define NO_SANITIZE __attribute__((no_sanitize("address", "thread", "undefined")))

/* Makes the `nth` wrapped call from now fail, in whichever thread makes it. 0 turns injection off. */
void inject_at(int64_t nth);
/* The name of the function that was made to fail since injection was last turned on, or NULL. */
const char *injected(void);

/* For the wrappers. Counts the call if libmcax or a plugin made it. If it is the one to fail, also sets errno. */
bool should_fail(const char *name, void *caller);

/* What happens to the calls that move the tcp btl's data (inject_socket.c). */
enum socket_faults {
    SOCKETS_WORK,
    SOCKETS_FAIL,      /* inject_at counts and fails these calls, and no others */
    SOCKETS_FALL_SHORT /* each moves only some of the bytes that it could, as any socket call may */
};

extern _Atomic enum socket_faults socket_faults;
/* How many calls have been cut short. */
extern _Atomic uint64_t short_calls;

#endif
