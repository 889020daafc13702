#include "../harness.h"

const struct behaviour transfer_cases[] = {{0}};
