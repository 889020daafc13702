/*
 * Tells Valgrind's memcheck of writes that it cannot see: those that another process or an RDMA adapter makes to this
 * process's memory. It would otherwise report their bytes as uninitialised.
 */
#ifndef CORE_UTIL_MEMCHECK_H
#define CORE_UTIL_MEMCHECK_H

#include <mcax.h>
#include <stdbool.h>

/* Constant once the library is loaded. Always false in a build without Valgrind's headers. */
extern bool is_under_valgrind;

void memcheck_define(const void *base, size_t size);
/* The same for the local side of each span. */
void memcheck_define_spans(const char *base, const mcax_span_t *spans, size_t count);

#endif
