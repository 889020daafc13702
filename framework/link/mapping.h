/* Shared mappings, which a forked child does not inherit. Any thread may call these. */
#ifndef LINK_MAPPING_H
#define LINK_MAPPING_H

#include <mcax/btl.h>

/* mcax_map_shared aligns a large mapping so that its address equals its file offset modulo this size. */
enum { HUGE_PAGE_SIZE = 2 << 20 };

#endif
