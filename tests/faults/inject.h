/* Makes the allocations and system calls of mcax's own code fail. */
#ifndef FAULTS_INJECT_H
#define FAULTS_INJECT_H

#include <stdint.h>

/* The `nth` from now fails with ENOMEM; 0 calls that off. */
void inject_at(int64_t nth);
/* The name of the function that failed since, or NULL. */
const char *injected(void);

#endif
