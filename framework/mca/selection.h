/* Selection lists: "a,b" allows only those, "^a,b" or "^a,^b" all but those, and an empty one all. */
#ifndef MCA_SELECTION_H
#define MCA_SELECTION_H

#include "mca/text.h"

/* It borrows the text that it was parsed from. */
struct selection {
    struct slice list;
    bool is_exclusive; /* as an empty list is */
};

/* MCAX_INVALID sets mcax_last_error to a few words, for the caller to put in a sentence. */
mcax_status_t selection_parse(const char *text, struct selection *selection);
/* Takes the first name, without its '^', off a copy of a selection. */
bool selection_take(struct selection *selection, struct slice *name);
/* Names match in any letter case. */
bool selection_allows(struct selection selection, const char *name);

/* Whether it is "a,b", and not empty or "^a,b". */
bool selection_names_some(struct selection selection);

#endif
