/* A cover: the registrations that the local buffer of one transfer lies in. The btl copies what they leave out. */
#ifndef CORE_MEM_COVER_H
#define CORE_MEM_COVER_H

#include "core/mem/mem.h"

/* It starts as zeroes, and must not move. */
struct cover {
    struct registration **held;     /* a reference to each */
    mcax_btl_registration_t *views; /* for the btl */
    size_t count, capacity;
    size_t settled;     /* how many of `held`, from the first, are known not to be pending */
    bool is_incomplete; /* some span has no registration */

    /* What the two lists point to if there is only one, which saves an allocation. */
    struct registration *only_held;
    mcax_btl_registration_t only_view;
};

/* Finds the registrations, and starts those that are missing and worth making. */
void cover_open(struct cover *cover, struct peer *peer, const mcax_transfer_t *transfer);
/* While one of them is pending, returns true and has `resume` called later. That must then call this again. */
bool cover_await(struct cover *cover, struct op *op, op_fn *resume);
/* Lists those that are ready in `transfer`. Returns false if they leave out GPU memory, which the btl cannot copy. */
bool cover_apply(struct cover *cover, mcax_transfer_t *transfer);
void cover_close(struct cover *cover);

#endif
