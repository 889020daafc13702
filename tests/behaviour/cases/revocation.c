#include "../harness.h"

const struct behaviour revocation_cases[] = {{0}};
