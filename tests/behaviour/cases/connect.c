#include "../harness.h"

const struct behaviour connect_cases[] = {{0}};
