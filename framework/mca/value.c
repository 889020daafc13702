/* The types of parameters: how each is parsed, checked against its bounds and described. */
#include "mca/value.h"
#include "mca/number.h"
#include "mca/selection.h"

#include <inttypes.h>
#include <limits.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SECOND UINT64_C(1000000000)

static const struct unit counts[] = {{"", "", 1}, {"k", "", 1 << 10}, {"m", "", 1 << 20}, {"g", "", 1 << 30}, {0}};

static const struct unit sizes[] = {
    {"", "b,byte,bytes", 1},
    {"k", "kb,ki,kib", UINT64_C(1) << 10},
    {"m", "mb,mi,mib", UINT64_C(1) << 20},
    {"g", "gb,gi,gib", UINT64_C(1) << 30},
    {"t", "tb,ti,tib", UINT64_C(1) << 40},
    {0},
};

static const struct unit durations[] = {
    {"ns", "nsec", 1},
    {"us", "usec,\u00b5s,\u03bcs", SECOND / 1000000},
    {"ms", "msec", SECOND / 1000},
    {"s", "sec,secs,second,seconds", SECOND},
    {"min", "mins,minute,minutes", 60 * SECOND},
    {"h", "hour,hours", 3600 * SECOND},
    {0},
};

static const struct type {
    const char *name;
    size_t size;
    const char *allowed;
    /* The remaining fields are only for numeric types. */
    const struct unit *units;
    uint64_t bare_scale, max;
    const char *examples;
} types[] = {
    [MCAX_PARAM_BOOL] = {"bool", sizeof(bool), .allowed = "true or false"},
    [MCAX_PARAM_INT] = {"int", sizeof(int), "a whole number", counts, 1, INT_MAX, ""},
    [MCAX_PARAM_SIZE] = {"size", sizeof(size_t), "a size", sizes, 1, SIZE_MAX, ", in bytes or with k, m, g or t"},
    [MCAX_PARAM_DURATION] = {"duration", sizeof(int64_t), "a duration", durations, SECOND, INT64_MAX,
                             ", in seconds or with ns, us, ms, s, min or h"},
    [MCAX_PARAM_CHOICE] = {"choice", sizeof(int), .allowed = "one of"},
    [MCAX_PARAM_STRING] = {"string", sizeof(char *), .allowed = "any text"},
    [MCAX_PARAM_PATH] = {"path", sizeof(char *), .allowed = "a path"},
    [MCAX_PARAM_PATHS] = {"paths", sizeof(char **), .allowed = "paths with ':' or ',' between"},
    [MCAX_PARAM_LIST] = {"list", sizeof(char *),
                         .allowed = "names with ',' between, or '^' and the names to leave out"},
    [MCAX_PARAM_RANGE] = {"range", sizeof(int[2]), "a whole number", counts, 1, INT_MAX, ", or two as first-last"},
};

size_t value_size(mcax_param_type_t type)
{
    return (size_t)type < sizeof(types) / sizeof(types[0]) ? types[type].size : 0;
}

const char *value_type_name(mcax_param_type_t type)
{
    return types[type].name;
}

static const char *format_bound(struct arena *arena, const mcax_param_t *param, int64_t bound)
{
    if (types[param->type].units == counts || bound < 0)
        return arena_printf(arena, "%" PRId64, bound);
    return number_format(arena, (uint64_t)bound, types[param->type].units);
}

const char *value_allowed(struct arena *arena, const mcax_param_t *param)
{
    const struct type *type = &types[param->type];
    if (param->type == MCAX_PARAM_CHOICE)
        return arena_printf(arena, "%s %s", type->allowed, param->choices);
    if (!type->units)
        return type->allowed;

    const char *min = format_bound(arena, param, param->min);
    int64_t max = param->max == 0 && type->units == counts ? INT_MAX : param->max;
    if (max == 0)
        return arena_printf(arena, "%s of %s or more%s", type->allowed, min, type->examples);
    return arena_printf(arena, "%s from %s to %s%s", type->allowed, min, format_bound(arena, param, max),
                        type->examples);
}

static int compare_to_bound(struct number number, int64_t bound)
{
    if (number.is_negative != (bound < 0))
        return number.is_negative ? -1 : 1;
    uint64_t magnitude = bound < 0 ? -(uint64_t)bound : (uint64_t)bound;
    int order = (number.magnitude > magnitude) - (number.magnitude < magnitude);
    return number.is_negative ? -order : order;
}

static bool is_in_range(const mcax_param_t *param, struct number number)
{
    if (number.is_negative ? param->type != MCAX_PARAM_INT || compare_to_bound(number, INT_MIN) < 0
                           : number.magnitude > types[param->type].max)
        return false;
    return compare_to_bound(number, param->min) >= 0 && (param->max == 0 || compare_to_bound(number, param->max) <= 0);
}

static mcax_status_t parse_number(struct arena *arena, const mcax_param_t *param, struct slice text,
                                  struct value *value)
{
    const struct type *type = &types[param->type];
    struct number number;
    const char *problem = number_parse(text, type->units, type->bare_scale, &number);
    if (problem || !is_in_range(param, number))
        return mcax_fail(MCAX_INVALID, "%s", problem ? problem : "out of range");

    if (type->units == counts) {
        value->field.integer = (int)(number.is_negative ? -(int64_t)number.magnitude : (int64_t)number.magnitude);
        value->text = arena_printf(arena, "%d", value->field.integer);
    } else if (param->type == MCAX_PARAM_SIZE) {
        value->field.size = (size_t)number.magnitude;
        value->text = arena_printf(arena, "%zu", value->field.size);
    } else {
        value->field.nanoseconds = (int64_t)number.magnitude;
        value->text = number_format(arena, number.magnitude, durations);
    }
    return MCAX_OK;
}

/* Firewalls and manuals write ranges in several ways. A dash at the very start is a sign. */
static mcax_status_t parse_range(struct arena *arena, const mcax_param_t *param, struct slice text, struct value *value)
{
    struct slice first = text, last = text;
    for (const char *at = text.start + !slice_is_empty(text); at < text.end && first.end == text.end; at++) {
        struct slice rest = {at, text.end};
        if (slice_take(&rest, "-") || slice_take(&rest, ":") || slice_take(&rest, "..") ||
            slice_take(&rest, "\u2013")) {
            first.end = at;
            last = rest;
        }
    }
    if (number_parse(slice_trim(first), counts, 1, &(struct number){0}) ||
        number_parse(slice_trim(last), counts, 1, &(struct number){0}))
        return mcax_fail(MCAX_INVALID, "not a number or a range");
    struct value ends[2] = {0};
    mcax_status_t status = parse_number(arena, param, slice_trim(first), &ends[0]);
    if (status == MCAX_OK)
        status = parse_number(arena, param, slice_trim(last), &ends[1]);
    if (status != MCAX_OK)
        return status;
    const int low = value->field.range[0] = ends[0].field.integer, high = value->field.range[1] = ends[1].field.integer;
    value->text = low == high ? ends[0].text : arena_printf(arena, "%d-%d", low, high);
    return low <= high ? MCAX_OK : mcax_fail(MCAX_INVALID, "a range that ends before it begins");
}

static mcax_status_t parse_bool(struct slice text, struct value *value)
{
    value->field.boolean = text_list_find("true,on,yes,enabled,enable,t,y,1", text) >= 0;
    if (!value->field.boolean && text_list_find("false,off,no,disabled,disable,f,n,0", text) < 0)
        return mcax_fail(MCAX_INVALID, "neither on nor off");
    value->text = value->field.boolean ? "true" : "false";
    return MCAX_OK;
}

static mcax_status_t parse_choice(struct arena *arena, const char *choices, struct slice text, struct value *value)
{
    value->field.integer = text_list_find(choices, text);
    if (value->field.integer < 0)
        return mcax_fail(MCAX_INVALID, "not among the choices");

    struct slice rest = slice_of(choices), choice = rest;
    for (int i = 0; i <= value->field.integer; i++)
        slice_take_item(&rest, ",", &choice);
    value->text = slice_copy(arena, choice);
    return MCAX_OK;
}

/* As in a shell, a leading ~ means $HOME or, if that is not set, the home folder in the password database. */
static mcax_status_t expand_path(struct arena *arena, struct slice path, const char **expanded)
{
    struct slice rest = path;
    if (!slice_take(&rest, "~") || (!slice_is_empty(rest) && *rest.start != '/')) {
        *expanded = slice_copy(arena, path);
        return MCAX_OK;
    }

    const char *home = getenv("HOME");
    struct passwd account, *found = NULL;
    char strings[4096];
    if (!home || !*home) {
        if (getpwuid_r(getuid(), &account, strings, sizeof(strings), &found) != 0 || !found)
            return mcax_fail(MCAX_INVALID, "relative to ~, but HOME is not set");
        home = account.pw_dir;
    }
    *expanded = arena_printf(arena, "%s%.*s", home, SLICE_ARGS(rest));
    return MCAX_OK;
}

static mcax_status_t parse_paths(struct arena *arena, struct slice text, struct value *value)
{
    const char **paths = arena_alloc(arena, (slice_length(text) / 2 + 2) * sizeof(*paths));
    if (!paths)
        return arena_failure();

    size_t count = 0, length = 0;
    for (struct slice path; slice_take_item(&text, ":,", &path); count++) {
        mcax_status_t status = expand_path(arena, path, &paths[count]);
        if (status != MCAX_OK)
            return status;
        length += strlen(paths[count]) + 1;
    }

    char *joined = arena_alloc(arena, length + 1), *end = joined;
    if (!joined)
        return arena_failure();
    for (size_t i = 0; i < count; i++)
        end = stpcpy(stpcpy(end, i > 0 ? ":" : ""), paths[i]);
    *value = (struct value){.field.paths = paths, .text = joined};
    return MCAX_OK;
}

mcax_status_t value_parse(struct arena *arena, const mcax_param_t *param, const char *text, struct value *value)
{
    struct slice trimmed = slice_trim(slice_of(text));
    mcax_status_t status = MCAX_OK;
    *value = (struct value){.field.string = text, .text = text};

    switch (param->type) {
    case MCAX_PARAM_BOOL:
        status = parse_bool(trimmed, value);
        break;
    case MCAX_PARAM_INT:
    case MCAX_PARAM_SIZE:
    case MCAX_PARAM_DURATION:
        status = parse_number(arena, param, trimmed, value);
        break;
    case MCAX_PARAM_RANGE:
        status = parse_range(arena, param, trimmed, value);
        break;
    case MCAX_PARAM_CHOICE:
        status = parse_choice(arena, param->choices, trimmed, value);
        break;
    case MCAX_PARAM_STRING:
        break;
    case MCAX_PARAM_PATH:
        status = expand_path(arena, slice_of(text), &value->field.string);
        value->text = value->field.string;
        break;
    case MCAX_PARAM_PATHS:
        status = parse_paths(arena, trimmed, value);
        break;
    case MCAX_PARAM_LIST:
        status = selection_parse(text, &(struct selection){0});
        break;
    }
    return arena->ran_out ? arena_failure() : status;
}

/* The unit that the user has probably left out, or NULL if seconds are plausible. */
static const char *likely_duration_unit(uint64_t given, uint64_t usual)
{
    if (usual > 0 && usual < SECOND)
        return given < SECOND && given / 1000 < usual ? NULL : usual < SECOND / 1000 ? "us" : "ms";
    /* Many libraries take timeouts in milliseconds. People write those as 5000, and long ones in seconds as 3600. */
    return given >= 1000 * SECOND && given % (500 * SECOND) == 0 ? "ms" : NULL;
}

/* The same for a size. A few bytes are plausible only where the default is small too. */
static const char *likely_size_unit(uint64_t given, uint64_t usual)
{
    if (usual < 64 << 10 || !((given < 1 << 10 && given <= usual >> 10) || given <= usual >> 18))
        return NULL;
    return given <= usual >> 28 ? "g" : given <= usual >> 16 && usual >= 1 << 20 ? "m" : "k";
}

const char *value_doubt(struct arena *arena, const mcax_param_t *param, const char *text)
{
    const struct type *type = &types[param->type];
    const bool is_duration = param->type == MCAX_PARAM_DURATION;
    struct slice bare = slice_trim(slice_of(text));
    struct number given, usual;
    if ((!is_duration && param->type != MCAX_PARAM_SIZE) || strspn(bare.start, "+0123456789.") != slice_length(bare) ||
        number_parse(bare, type->units, type->bare_scale, &given) || given.magnitude == 0 ||
        number_parse(slice_of(param->default_text), type->units, type->bare_scale, &usual))
        return NULL;

    const char *unit = (is_duration ? likely_duration_unit : likely_size_unit)(given.magnitude, usual.magnitude);
    if (!unit)
        return NULL;
    return arena_printf(
        arena, "has no unit, and so means %.*s %s, where the default is %s; write the unit, as in %.*s%s or %.*s%s",
        SLICE_ARGS(bare), is_duration ? "seconds" : "bytes", param->default_text, SLICE_ARGS(bare), unit,
        SLICE_ARGS(bare), is_duration ? "s" : "b");
}
