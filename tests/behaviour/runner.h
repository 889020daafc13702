/* What a test program can ask of runner.c, which has its main(). */
#ifndef BEHAVIOUR_RUNNER_H
#define BEHAVIOUR_RUNNER_H

#include <stdbool.h>

/* Set it before main to have the cases take turns at the states of MCAX_TEST_STDIO (verify/closed_stdio.h). */
extern bool rotates_stdio;

#endif
