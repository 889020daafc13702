#include "../harness.h"

const struct behaviour loss_cases[] = {{0}};
