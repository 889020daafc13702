/* Parameter files, and each setting in one as a value of every type. */
#include "mca/param_file.h"
#include "mca/value.h"

static mcax_status_t parse_as_every_type(void *arena, const struct param_file_entry *entry)
{
    const struct slice text = entry->value.start ? entry->value : entry->name;
    for (mcax_param_type_t type = MCAX_PARAM_BOOL; type <= MCAX_PARAM_RANGE; type++)
        value_parse(arena, &(mcax_param_t){.name = "p", .type = type, .choices = "auto,native"},
                    slice_copy(arena, text), &(struct value){0});
    return MCAX_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    param_file_parse("input", (const char *)data, size, &(struct param_file_reader){parse_as_every_type, NULL, &arena});
    arena_free(&arena);
    return 0;
}
