/* Fault injection: makes one allocation or system call in libmcax or its plugins fail. */
#ifndef FAULTS_INJECT_H
#define FAULTS_INJECT_H

#include <stdint.h>

/* Makes the `nth` wrapped call from now fail, in whichever thread makes it. 0 turns injection off. */
void inject_at(int64_t nth);
/* The name of the function that was made to fail since injection was last turned on, or NULL. */
const char *injected(void);

#endif
