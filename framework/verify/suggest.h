/* Suggests names for one that was mistyped on the command line of `mcax verify`. */
#ifndef VERIFY_SUGGEST_H
#define VERIFY_SUGGEST_H

#include <stddef.h>

/*
 * Writes "; the nearest is A" to stderr, or up to three names that are equally near. `name_at` returns
 * NULL past the last name. `typed` may be any part of the name that was meant.
 */
void suggest_names(const char *typed, const char *(*name_at)(size_t index));

#endif
