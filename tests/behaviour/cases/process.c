#include "../harness.h"

const struct behaviour process_cases[] = {{0}};
