/* Collects the errors of a lenient open. */
#include "mca/rejections.h"
#include "mca/text.h"

#include <string.h>
#include <utlist.h>

struct rejection {
    const char *error;
    struct rejection *prev, *next;
};

struct suspect {
    const char *name, *value, *source;
    bool is_blamed;
    struct suspect *next;
};

static bool add_error(struct rejections *rejections, const char *error)
{
    struct rejection *rejection = arena_alloc(&rejections->arena, sizeof(*rejection));
    if (!rejection || rejections->arena.ran_out)
        return false;
    rejection->error = error;
    DL_APPEND(rejections->errors, rejection);
    return true;
}

mcax_status_t rejections_absorb(struct rejections *rejections, mcax_status_t status)
{
    if (!rejections || status != MCAX_INVALID)
        return status;
    if (rejections->is_retry || add_error(rejections, slice_copy(&rejections->arena, slice_of(mcax_last_error()))))
        return MCAX_OK;
    return arena_failure();
}

void rejections_suspect(struct rejections *rejections, const mcax_param_info_t *param, const char *value)
{
    struct suspect *suspect =
        rejections && !rejections->is_retry ? arena_alloc(&rejections->arena, sizeof(*suspect)) : NULL;
    if (!suspect)
        return;
    suspect->name = slice_copy(&rejections->arena, slice_of(param->name));
    suspect->value = slice_copy(&rejections->arena, slice_of(value));
    suspect->source = slice_copy(&rejections->arena, slice_of(param->source));
    LL_PREPEND(rejections->suspects, suspect);
}

/*
 * Of the set parameters that the error names, returns the first whose value it quotes too. Otherwise returns the first,
 * since an error gives its cause before any remedy.
 */
static struct suspect *find_culprit(const struct rejections *rejections, const char *error)
{
    struct suspect *first = NULL, *suspect;
    for (const char *rest = error; *rest;) {
        const struct slice word = {rest, rest + strspn(rest, TEXT_NAME_LETTERS)};
        LL_FOREACH(rejections->suspects, suspect) {
            if (suspect->is_blamed || !slice_is(word, suspect->name))
                continue;
            if (*suspect->value && strstr(error, suspect->value))
                return suspect;
            first = first ? first : suspect;
        }
        rest = word.end + slice_is_empty(word);
    }
    return first;
}

const char *rejections_origin(struct rejections *rejections, const char *error)
{
    const struct suspect *suspect = rejections ? find_culprit(rejections, error) : NULL;
    return suspect ? arena_printf(&rejections->arena, "; %s was set by %s", suspect->name, suspect->source) : "";
}

bool rejections_blame(struct rejections *rejections)
{
    const char *error = mcax_last_error();
    struct suspect *suspect = find_culprit(rejections, error);
    if (!suspect ||
        !add_error(rejections, arena_printf(&rejections->arena, "%s%s", error, rejections_origin(rejections, error))))
        return false;
    suspect->is_blamed = rejections->is_retry = true;
    return true;
}

bool rejections_is_blamed(const struct rejections *rejections, const char *name)
{
    for (const struct suspect *suspect = rejections ? rejections->suspects : NULL; suspect; suspect = suspect->next)
        if (suspect->is_blamed && strcmp(suspect->name, name) == 0)
            return true;
    return false;
}

void rejections_report(struct rejections *rejections, mcax_bad_setting_fn *callback, void *arg)
{
    const struct rejection *rejection;
    DL_FOREACH(rejections->errors, rejection)
        callback(arg, rejection->error);
    arena_free(&rejections->arena);
}
