/* Implements memcheck.h with Valgrind's client requests, which are macros and need no library. */
#include "core/util/memcheck.h"

bool is_under_valgrind;

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>

/* The request that leaves freed bytes inaccessible visits each byte, which would take hours for a huge region. */
enum { LARGEST_CHECKED_SIZE = 64 << 20 };

__attribute__((constructor)) static void detect_valgrind(void)
{
    is_under_valgrind = RUNNING_ON_VALGRIND != 0;
}

void memcheck_define(const void *base, size_t size)
{
    if (size <= LARGEST_CHECKED_SIZE)
        VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(base, size);
    else
        VALGRIND_MAKE_MEM_DEFINED(base, size);
}
#else
void memcheck_define(const void *base, size_t size)
{
    (void)base, (void)size;
}
#endif

void memcheck_define_spans(const char *base, const mcax_span_t *spans, size_t count)
{
    for (size_t i = 0; i < count; i++)
        memcheck_define(base + spans[i].local, spans[i].size);
}
