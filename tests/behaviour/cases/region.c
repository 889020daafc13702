#include "../harness.h"

const struct behaviour region_cases[] = {{0}};
