#include "../harness.h"

const struct behaviour thread_cases[] = {{0}};
