/* Parses and applies selection lists, such as the values of `btl` and `link_interfaces`. */
#include "mca/selection.h"

mcax_status_t selection_parse(const char *text, struct selection *selection)
{
    struct slice rest = slice_of(text), item;
    *selection = (struct selection){.list = rest};
    selection->is_exclusive = !slice_take_item(&rest, ",", &item) || slice_take(&item, "^");

    while (!selection->is_exclusive && slice_take_item(&rest, ",", &item))
        if (slice_take(&item, "^"))
            return mcax_fail(MCAX_INVALID, "a mix of names to use and names to leave out");
    return MCAX_OK;
}

bool selection_take(struct selection *selection, struct slice *name)
{
    while (slice_take_item(&selection->list, ",", name)) {
        slice_take(name, "^");
        slice_take_spaces(name);
        if (!slice_is_empty(*name))
            return true;
    }
    return false;
}

bool selection_allows(struct selection selection, const char *name)
{
    for (struct slice listed; selection_take(&selection, &listed);)
        if (slice_is(listed, name))
            return !selection.is_exclusive;
    return selection.is_exclusive;
}

bool selection_names_some(struct selection selection)
{
    return !selection.is_exclusive && selection_take(&selection, &(struct slice){0});
}
