#include "../harness.h"

const struct behaviour resource_cases[] = {{0}};
