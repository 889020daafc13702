/* mcax info: the components, parameters and counters of a context, as text for people or as lines for scripts. */
#include "tool.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { DEFAULT_LEVEL = 3, MAX_LEVEL = 9, PAGE_WIDTH = 100, INDENT = 6 };

struct request {
    const char *framework, *component; /* NULL for all */
    int level;                         /* 0 unless it was given */
    bool wants_all, wants_help, is_parsable;
};

static const char help[] =
    "Usage: mcax info [--all | --level N] [--param FRAMEWORK [COMPONENT]] [--parsable]\n"
    "List the parameter files, components, parameters and counters that a program would get.\n"
    "Without options, the parameters are those of levels 1 to 3, and any that are set.\n"
    "Each setting that would fail a program is reported at the end, and the exit status is then 1.\n\n"
    "Options:\n"
    "  --all                          List the parameters of every level\n"
    "  --level N                      List those of levels 1 to N, which is at most 9\n"
    "  --param FRAMEWORK [COMPONENT]  List only that framework or component; 'mca' is the library itself\n"
    "  --parsable                     Print one fact on each line, as ompi_info does\n"
    "  --mca NAME VALUE               Set a parameter\n\n"
    "Example:\n"
    "  mcax info --param btl smcuda --mca btl_smcuda_eager_limit 8k";

static const char *null_if_all(const char *name)
{
    return strcasecmp(name, "all") == 0 ? NULL : name;
}

static int read_options(int argc, char **argv, struct request *request)
{
    static const struct option options[] = {
        {"all", no_argument, NULL, 'a'},
        {"level", required_argument, NULL, 'l'},
        {"param", required_argument, NULL, 'p'},
        {"parsable", no_argument, NULL, 's'},
        {"parseable", no_argument, NULL, 's'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    bool has_param = false;

    for (int option; (option = tool_next_option(argc, argv, options)) != -1;) {
        switch (option) {
        case 'a':
            request->wants_all = true;
            break;
        case 'l':
            request->level = optarg[0] - '0';
            if (request->level < 1 || request->level > MAX_LEVEL || optarg[1] != '\0')
                return tool_bad_usage("--level takes a number from 1 to %d, not '%s'", MAX_LEVEL, optarg);
            break;
        case 'p':
            if (has_param)
                return tool_bad_usage("--param can be given only once");
            has_param = request->wants_all = true;
            request->framework = null_if_all(optarg);
            break;
        case 's':
            request->is_parsable = true;
            break;
        case 'h':
            request->wants_help = true;
            break;
        default:
            return TOOL_BAD_USAGE;
        }
    }
    if (has_param && optind < argc)
        request->component = null_if_all(argv[optind++]);
    return optind < argc ? tool_bad_usage("unexpected argument '%s'", argv[optind]) : TOOL_OK;
}

/* ---- What is listed. As in ompi_info, the library itself is "mca" and a whole framework is "base". ---- */

static const char *framework_label(const char *framework)
{
    return framework ? framework : "mca";
}

static const char *component_label(const char *component)
{
    return component ? component : "base";
}

static bool is_wanted(const struct request *request, const char *framework, const char *component)
{
    return (!request->framework || strcasecmp(request->framework, framework_label(framework)) == 0) &&
           (!request->component || strcasecmp(request->component, component_label(component)) == 0);
}

static bool is_wanted_param(const struct request *request, const mcax_param_info_t *param)
{
    if (!is_wanted(request, param->framework, param->component))
        return false;
    if (request->level > 0)
        return param->level <= request->level;
    return request->wants_all || param->level <= DEFAULT_LEVEL || strcmp(param->source, "default") != 0;
}

/* Like mcax_component_info, with the btl that is built into the library after the other btls. */
static const mcax_component_info_t *component_at(mcax_t *mcax, size_t index)
{
    static const mcax_component_info_t self = {.framework = "btl",
                                               .name = "self",
                                               .version = "",
                                               .file = "(built in)",
                                               .remark = "between a context and itself"};
    size_t count = 0, position = 0;
    for (const mcax_component_info_t *component; (component = mcax_component_info(mcax, count)); count++)
        if (strcmp(component->framework, self.framework) == 0)
            position = count + 1;
    if (position == 0)
        position = count;
    return index == position ? &self : mcax_component_info(mcax, index - (index > position));
}

/*
 * Whether --param names a framework or component that exists. Every framework has a parameter, and every component is
 * listed, even if it is not loaded.
 */
static bool request_matches_anything(mcax_t *mcax, const struct request *request)
{
    const mcax_param_info_t *param;
    for (size_t i = 0; (param = mcax_param_info(mcax, i)); i++)
        if (is_wanted(request, param->framework, param->component))
            return true;
    const mcax_component_info_t *component;
    for (size_t i = 0; (component = component_at(mcax, i)); i++)
        if (is_wanted(request, component->framework, component->name))
            return true;
    return false;
}

/*
 * Prints `text` with its C0 and C1 control characters escaped, in any locale. Values and paths come from users, and
 * must not be able to start a new line or send a terminal escape sequence.
 */
static void put_text(const char *before, const char *text, const char *after)
{
    fputs(before, stdout);
    for (const unsigned char *byte = (const unsigned char *)text; *byte; byte++) {
        if (byte[0] == 0xc2 && byte[1] >= 0x80 && byte[1] <= 0x9f)
            printf("\\xc2\\x%02x", *++byte);
        else if (*byte < ' ' || *byte == 0x7f)
            printf("\\x%02x", *byte);
        else
            putchar(*byte);
    }
    fputs(after, stdout);
}

/* ---- For people ---- */

static void put_paragraph(const char *text)
{
    for (size_t column = 0; *(text += strspn(text, " \n"));) {
        size_t length = strcspn(text, " \n");
        if (column > 0 && column + 1 + length > PAGE_WIDTH) {
            putchar('\n');
            column = 0;
        }
        column += (size_t)printf("%*s%.*s", column == 0 ? INDENT : 1, "", (int)length, text);
        text += length;
    }
    putchar('\n');
}

static void show_version(void)
{
    printf("mcax %s\n", mcax_version());
}

static void show_file(const char *path)
{
    put_text("  ", path, "\n");
}

static void show_component(const mcax_component_info_t *component)
{
    printf("  %s %s", component->framework, component->name);
    if (*component->version)
        put_text(" ", component->version, "");
    printf(", priority %d: ", component->priority);
    if (component->unused_because)
        put_text("not used: ", component->unused_because, "\n");
    else if (component->remark)
        put_text("can run ", component->remark, "\n");
    else
        puts("can run");
    printf("%*s", INDENT, "");
    put_text("", component->file, "\n");
}

static void show_param(const mcax_param_info_t *param)
{
    printf("  %s = ", param->name);
    put_text("", *param->value ? param->value : "\"\"", "");
    put_text("  [", param->source, "]\n");
    put_paragraph(param->help);
    printf("%*sLevel %d; %s; default %s\n", INDENT, "", param->level, param->allowed,
           *param->default_text ? param->default_text : "\"\"");
}

static void show_counter(const mcax_counter_info_t *counter)
{
    printf("  %s\n", counter->name);
    put_paragraph(counter->help);
}

/* ---- For scripts: the last field runs to the end of the line, and may hold colons ---- */

static void put_parsable_line(const char *framework, const char *component, const char *kind, const char *name,
                              const char *field, const char *text)
{
    printf("mca:%s:%s:", framework_label(framework), component_label(component));
    if (kind)
        printf("%s:%s:", kind, name);
    printf("%s:", field);
    put_text("", text, "\n");
}

static void list_version(void)
{
    printf("mcax:version:full:%s\n", mcax_version());
}

static void list_file(const char *path)
{
    put_text("path:param_file:", path, "\n");
}

static void list_component(const mcax_component_info_t *component)
{
    char priority[16];
    snprintf(priority, sizeof(priority), "%d", component->priority);
    const char *const facts[][2] = {
        {"version", component->version},
        {"file", component->file},
        {"priority", priority},
        {"selected", component->unused_because ? "false" : "true"},
        {"unused_because", component->unused_because},
        {"remark", component->remark},
    };
    for (size_t i = 0; i < sizeof(facts) / sizeof(facts[0]); i++)
        if (facts[i][1])
            put_parsable_line(component->framework, component->name, NULL, NULL, facts[i][0], facts[i][1]);
}

static void list_param(const mcax_param_info_t *param)
{
    const char level[] = {(char)('0' + param->level), '\0'};
    const char *const facts[][2] = {
        {"value", param->value}, {"source", param->source},   {"level", level},      {"default", param->default_text},
        {"type", param->type},   {"allowed", param->allowed}, {"help", param->help},
    };
    for (size_t i = 0; i < sizeof(facts) / sizeof(facts[0]); i++)
        put_parsable_line(param->framework, param->component, "param", param->name, facts[i][0], facts[i][1]);
}

static void list_counter(const mcax_counter_info_t *counter)
{
    put_parsable_line(counter->framework, counter->component, "counter", counter->name, "help", counter->help);
}

/* ---- The report, in either form ---- */

struct output_format {
    bool has_headings;
    void (*version)(void);
    void (*file)(const char *path);
    void (*component)(const mcax_component_info_t *component);
    void (*param)(const mcax_param_info_t *param);
    void (*counter)(const mcax_counter_info_t *counter);
};

static const struct output_format readable_format = {true,           show_version, show_file,
                                                     show_component, show_param,   show_counter};
static const struct output_format parsable_format = {false,          list_version, list_file,
                                                     list_component, list_param,   list_counter};

static void put_heading(const struct output_format *output_format, const char *heading, bool is_empty)
{
    if (output_format->has_headings)
        printf("\n%s:%s\n", heading, is_empty ? " none" : "");
}

static void print_report(mcax_t *mcax, const struct request *request, const struct output_format *output_format)
{
    output_format->version();

    const char *file;
    put_heading(output_format, "Parameter files read", !mcax_param_file(mcax, 0));
    for (size_t i = 0; (file = mcax_param_file(mcax, i)); i++)
        output_format->file(file);

    const mcax_component_info_t *component;
    put_heading(output_format, "Components", false);
    for (size_t i = 0; (component = component_at(mcax, i)); i++)
        if (is_wanted(request, component->framework, component->name))
            output_format->component(component);

    const mcax_param_info_t *param;
    put_heading(output_format, request->wants_all || request->level ? "Parameters" : "Parameters (--all lists more)",
                false);
    for (size_t i = 0; (param = mcax_param_info(mcax, i)); i++)
        if (is_wanted_param(request, param))
            output_format->param(param);

    const mcax_counter_info_t *counter;
    put_heading(output_format, "Counters", !mcax_counter_info(mcax, 0));
    for (size_t i = 0; (counter = mcax_counter_info(mcax, i)); i++)
        if (is_wanted(request, counter->framework, counter->component))
            output_format->counter(counter);
}

static int report_no_match(const struct request *request)
{
    static const char hint[] = "'mcax info' lists the frameworks and their components";
    if (request->framework && request->component)
        return tool_fail("nothing belongs to '%s %s'; %s", request->framework, request->component, hint);
    return tool_fail("nothing belongs to '%s'; %s", request->framework ? request->framework : request->component, hint);
}

/* Keeps the errors for the end of the report, where they are seen. `errors` is a memory stream. */
static void keep_error(void *errors, const char *error)
{
    fwrite(error, 1, strlen(error) + 1, errors);
}

static int inspect(const struct request *request, const char *const *settings)
{
    char *errors = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&errors, &size);
    if (!stream)
        return tool_fail("out of memory");
    mcax_t *mcax;
    const mcax_status_t status = mcax_open_lenient(settings, keep_error, stream, &mcax);
    int result = fclose(stream) == 0 ? TOOL_OK : tool_fail("out of memory");

    if (status == MCAX_OK && request_matches_anything(mcax, request))
        print_report(mcax, request, request->is_parsable ? &parsable_format : &readable_format);
    else if (status == MCAX_OK)
        result = report_no_match(request);
    fflush(stdout);
    for (size_t at = 0; errors && at < size; at += strlen(errors + at) + 1)
        result = tool_fail("%s", errors + at);
    free(errors);
    if (status != MCAX_OK)
        return tool_fail("%s", mcax_last_error());
    tool_close(mcax, result);
    return result;
}

int info_main(int argc, char **argv, const char *const *settings)
{
    struct request request = {0};
    int result = read_options(argc, argv, &request);
    if (result != TOOL_OK)
        return result;
    if (request.wants_help) {
        puts(help);
        return TOOL_OK;
    }
    return inspect(&request, settings);
}
