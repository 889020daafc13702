#include "../harness.h"

const struct behaviour atomic_cases[] = {{0}};
