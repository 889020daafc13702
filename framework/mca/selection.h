/*
 * Selection lists, as in Open MPI. "a,b" allows only a and b, "^a,b" or "^a,^b" allows everything else, and an empty
 * list allows everything.
 */
#ifndef MCA_SELECTION_H
#define MCA_SELECTION_H

#include "mca/text.h"

/* A parsed list. It points into the original text, which must outlive it. */
struct selection {
    struct slice list;
    bool is_exclusive; /* the names are those to leave out; also true for an empty list */
};

/* On MCAX_INVALID, mcax_last_error holds only a phrase, which the caller builds into its error message. */
mcax_status_t selection_parse(const char *text, struct selection *selection);
/* Removes the first name, and returns it without any '^'. Returns false if none is left. Iterate over a copy. */
bool selection_take(struct selection *selection, struct slice *name);
/* Names match in any letter case. */
bool selection_allows(struct selection selection, const char *name);

/* Whether the list names what to use, as "a,b" does. False for "^a,b" and for an empty list. */
bool selection_names_some(struct selection selection);

#endif
