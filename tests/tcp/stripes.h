/* What the cases on large packets share. */
#ifndef TCP_STRIPES_H
#define TCP_STRIPES_H

#include "verify/harness.h"

enum { TAG = 1, DEFAULT_LINKS = 4 };

/* Both sides call this. It returns once each has all of the stripes, and has sent over them. */
void open_stripes(struct side *side);

#endif
