/*
 * `mcax verify`: runs the suite's cases on the btl that the user's parameters select.
 *
 * The suite must know which transport and path to expect. So a first case, "survey", connects two processes and reports
 * what they chose for each kind of memory. The other cases then run with that btl alone. The probes of
 * diagnosis.c run once: before the cases if all were asked for, and otherwise after the first failure.
 */
#include "diagnosis.h"
#include "role.h"
#include "suggest.h"

#include <getopt.h>
#include <stdio.h>
#include <sys/param.h>

#define SURVEY_VARIABLE "MCAX_TEST_FINDINGS" /* passes the survey's results to the cases' processes */
#define SURVEY_PREFIX "survey: "             /* starts the line of results in the survey's stderr */

enum { MAX_NAME = 100, MEMORY_KINDS = 3 };

/* A survey that fails sooner has not hung, and its error message says why it failed. */
enum { LONGEST_REFUSAL_MS = 10000 };

static const char help[] =
    "Usage: mcax verify [OPTION]... [NAME]...\n"
    "Test each promise of mcax.h between local processes, on the selected transport (btl).\n"
    "With NAMEs, run only the cases whose names contain one of them.\n\n"
    "  --diagnose         Only check the basic duties of the btl, such as its wake-ups\n"
    "  --fail-fast        Stop at the first case that fails\n"
    "  --full             Run ten times as many rounds, and add transfers past 4 GiB\n"
    "  --gpu              Check GPU memory too\n"
    "  --group GROUP      Run only the cases of a group, such as transfer, loss or thread\n"
    "  --list             Print the names of the cases, and run none\n"
    "  --memory KIND      Check only one kind of memory: malloc, mcax_alloc or, with --gpu, gpu\n"
    "  --remote COMMAND   Run the peers on another machine; COMMAND runs mcax there, as 'ssh HOST mcax' does\n"
    "  --skip TEXT        Leave out the cases whose names contain TEXT\n"
    "  --timeout SECONDS  Treat a wait this long as a hang; by default 20, or 200 with --full\n\n"
    "Example:\n"
    "  MCAX_COMPONENT_PATH=. MCAX_BTL=sockets mcax verify";

struct configuration configurations[MEMORY_KINDS + 1] = {
    {.name = "malloc", .memory = &malloc_memory},
    {.name = "mcax_alloc", .memory = &library_memory},
    {.name = "gpu", .memory = &gpu_memory},
};

static void report_path(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    fprintf(stderr, SURVEY_PREFIX "%s %s \n", mcax_peer_transport(side->mcax, side->peer), mcax_remote_path(remote));
}

static const struct test_case survey = {"survey", "Two processes connect, and one attaches a region of the other's.",
                                        report_path, own_region};

/*
 * Fills in the configurations from the survey's results: a transport and a path for each kind of memory, separated by
 * spaces. Returns how many it filled in.
 */
static size_t apply_survey(const char *results)
{
    static char names[MEMORY_KINDS][2][MAX_NAME], selection[sizeof "btl=" + MAX_NAME];
    size_t kind = 0;
    for (int used;
         results && kind < MEMORY_KINDS && sscanf(results, "%99s %99s%n", names[kind][0], names[kind][1], &used) == 2;
         kind++) {
        results += used;
        snprintf(selection, sizeof selection, "btl=%s", names[0][0]);
        /* Select this btl alone, so that a fallback to another cannot hide its failures. */
        configurations[kind].settings[0] = selection;
        configurations[kind].transport = names[kind][0];
        configurations[kind].path = names[kind][1];
        configurations[kind].path_without_cma = strcmp(names[kind][1], "smcuda:cma") == 0 ? "smcuda:copy" : NULL;
    }
    return kind;
}

static const struct test_case basic_duties = {"basic_duties",
                                              "The btl connects, delivers, completes and wakes as mcax/btl.h asks."};

static void print_lines(const char *heading, const char *text)
{
    for (; *text; heading = "", text += strspn(text, "\n")) {
        const int length = (int)strcspn(text, "\n");
        printf("%-7s %.*s\n", heading, length, text);
        text += length;
    }
}

/* Returns true if no cause was found. */
static bool print_cause(void)
{
    char *finding = diagnose(configurations);
    const bool is_sound = !finding;
    print_lines("cause:",
                is_sound ? "none found; the btl connects, delivers, completes and wakes as mcax/btl.h asks" : finding);
    free(finding);
    return is_sound;
}

static void print_outcome(const struct test_case *test_case, const char *where, enum case_result result,
                          const char *transcript)
{
    printf("%-7s %-16s %s: %s\n",
           result == PASSED    ? "ok"
           : result == SKIPPED ? "skipped"
                               : "BROKEN",
           where, test_case->name, test_case->description);
    if (result != PASSED)
        print_lines("", transcript);
}

/* The core's timers can carry a btl that lacks a wake-up through every case, though slowly. So this counts as one. */
static enum case_result check_basic_duties(void)
{
    char *finding = diagnose(configurations);
    const enum case_result result = finding ? FAILED : PASSED;
    print_outcome(&basic_duties, configurations->path, result, "");
    print_lines("cause:", finding ? finding : "");
    free(finding);
    return result;
}

/* Runs the survey for the first `kinds` kinds of memory. Returns false, after printing why, if it fails. */
static bool run_survey(size_t kinds)
{
    char results[MEMORY_KINDS * 2 * MAX_NAME + 1] = "";
    for (size_t kind = 0; kind < kinds; kind++) {
        char *transcript;
        const int64_t start = now_ms();
        enum case_result result = case_run(&survey, &configurations[kind], &transcript);
        const char *report = strstr(transcript, SURVEY_PREFIX);
        if (result == PASSED && report)
            strncat(results, report + strlen(SURVEY_PREFIX),
                    MIN(strcspn(report + strlen(SURVEY_PREFIX), "\n"), 2 * MAX_NAME));
        else
            print_outcome(&survey, configurations[kind].name, FAILED, transcript);
        if (result != PASSED && kind == 0 && now_ms() - start >= MIN(patience_ms(), LONGEST_REFUSAL_MS))
            print_cause();
        free(transcript);
        if (result != PASSED)
            return false;
    }
    return setenv(SURVEY_VARIABLE, results, 1) == 0 && apply_survey(results) == kinds;
}

/* The cases that the command line asks for. */
struct selection {
    const struct test_case *group; /* one of case_tables, or NULL for all */
    const char *skipped;           /* a part of the names to leave out, or NULL */
    const char *memory;            /* a configuration's name, or NULL for all */
    char **names;                  /* parts of the names to run, ending with NULL; none means all */
};

static bool is_selected(const struct test_case *test_case, const struct selection *selection)
{
    const struct test_case *row = selection->group;
    while (row && row->name && row != test_case)
        row++;
    if ((row && !row->name) || (selection->skipped && strstr(test_case->name, selection->skipped)))
        return false;
    for (char **name = selection->names; *name; name++)
        if (strstr(test_case->name, *name))
            return true;
    return !*selection->names;
}

static const char *case_name_at(size_t index)
{
    return case_at(index) ? case_at(index)->name : NULL;
}

static const char *group_name_at(size_t index)
{
    return group_names[index];
}

/* Reports a part of a name that no case has. `purpose` is "" or the option that it was given to. */
static bool is_in_some_name(const char *part, const char *purpose)
{
    for (size_t i = 0; case_at(i); i++)
        if (strstr(case_at(i)->name, part))
            return true;
    fprintf(stderr, "mcax verify: %sno case has '%s' in its name (--list shows them)", purpose, part);
    suggest_names(part, case_name_at);
    fputc('\n', stderr);
    return false;
}

/* Reports each wrong name, and returns false if no case can be selected. The others still run after a wrong NAME. */
static bool check_selection(const struct selection *selection, size_t kinds)
{
    if (selection->skipped)
        is_in_some_name(selection->skipped, "--skip leaves out nothing, since ");
    bool has_name = !*selection->names, has_memory = !selection->memory;
    for (char **name = selection->names; *name; name++)
        has_name |= is_in_some_name(*name, "");
    for (size_t kind = 0; kind < kinds && !has_memory; kind++)
        has_memory = strcmp(selection->memory, configurations[kind].name) == 0;
    if (!has_memory)
        fprintf(stderr, "mcax verify: --memory takes malloc, mcax_alloc or, with --gpu, gpu; not '%s'\n",
                selection->memory);
    if (!has_name || !has_memory)
        return false;

    for (size_t i = 0; case_at(i); i++)
        if (is_selected(case_at(i), selection))
            return true;
    fputs("mcax verify: --group or --skip leaves out every case that was asked for\n", stderr);
    return false;
}

/* Returns the group's table, or NULL after listing the groups. */
static const struct test_case *find_group(const char *name)
{
    for (size_t i = 0; group_names[i]; i++)
        if (strcmp(group_names[i], name) == 0)
            return case_tables[i];
    fprintf(stderr, "mcax verify: there is no group '%s'", name);
    suggest_names(name, group_name_at);
    fputs("; the groups are:", stderr);
    for (size_t i = 0; group_names[i]; i++)
        fprintf(stderr, " %s", group_names[i]);
    fputc('\n', stderr);
    return NULL;
}

/* Runs and prints the selected cases, and returns the exit status. */
static int run_cases(size_t kinds, const struct selection *selection, bool fails_fast)
{
    unsigned counts[SKIPPED + 1] = {0};
    const bool checks_duties = !*selection->names && !selection->group && !is_remote_run();
    if (checks_duties)
        counts[check_basic_duties()]++;
    for (const struct configuration *configuration = configurations; configuration < configurations + kinds;
         configuration++) {
        if (selection->memory && strcmp(selection->memory, configuration->name) != 0)
            continue;
        if (!selection->memory && configuration->memory == &library_memory && strstr(configuration->path, ":messages"))
            continue; /* this path treats mcax_alloc memory like malloc's, which is tested already */
        const struct test_case *test_case;
        for (size_t i = 0; (test_case = case_at(i)) && !(fails_fast && counts[FAILED]); i++) {
            if (!case_applies(test_case, configuration) || !is_selected(test_case, selection))
                continue;
            char *transcript;
            enum case_result result = case_run(test_case, configuration, &transcript);
            print_outcome(test_case, configuration->path, result, transcript);
            if (counts[result]++ == 0 && result == FAILED && !checks_duties)
                print_cause();
            free(transcript);
        }
    }
    printf("%u kept, %u broken, %u skipped\n", counts[PASSED], counts[FAILED], counts[SKIPPED]);
    if (counts[PASSED] + counts[FAILED] + counts[SKIPPED] == 0)
        fputs("mcax verify: none of the chosen cases applies to this run; some need --full, or do not work with "
              "--remote\n",
              stderr);
    return counts[FAILED] == 0 && counts[PASSED] > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* Prints the selected cases' names. Not all of them apply to every transport. */
static int list_cases(const struct selection *selection)
{
    const struct test_case *test_case;
    for (size_t i = 0; (test_case = case_at(i)); i++)
        if (is_selected(test_case, selection))
            puts(test_case->name);
    return ferror(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
}

static bool set_timeout(const char *seconds)
{
    char *rest, milliseconds[32];
    double value = strtod(seconds, &rest);
    snprintf(milliseconds, sizeof milliseconds, "%.0f", value * 1000);
    return !*rest && value >= 0.1 && value <= 86400 && setenv("MCAX_TEST_PATIENCE_MS", milliseconds, 1) == 0;
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"fail-fast", no_argument, NULL, 'x'},
                                            {"full", no_argument, NULL, 'f'},
                                            {"gpu", no_argument, NULL, 'g'},
                                            {"timeout", required_argument, NULL, 't'},
                                            {"group", required_argument, NULL, 'G'},
                                            {"skip", required_argument, NULL, 's'},
                                            {"list", no_argument, NULL, 'l'},
                                            {"memory", required_argument, NULL, 'm'},
                                            {"help", no_argument, NULL, 'h'},
                                            {"remote", required_argument, NULL, 'r'},
                                            {"agent", no_argument, NULL, 'a'},
                                            {"diagnose", no_argument, NULL, 'd'},
                                            {0}};
    apply_survey(getenv(SURVEY_VARIABLE));
    const struct test_case *probe = argc > 3 ? diagnosis_probe(argv[3]) : NULL;
    play_role_if_asked(argc, argv, probe ? probe : &survey);

    size_t kinds = MEMORY_KINDS - 1;
    bool fails_fast = false, only_lists = false, only_diagnoses = false;
    struct selection selection = {0};
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 'h')
            return puts(help) < 0;
        if (option == 'a')
            return run_agent();
        if (option == '?' || (option == 'r' && (!*optarg || setenv(REMOTE_VARIABLE, optarg, 1) < 0)) ||
            (option == 't' && !set_timeout(optarg))) {
            fputs("mcax verify: bad option or value; see 'mcax verify --help'\n", stderr);
            return 2;
        }
        if (option == 'G' && !(selection.group = find_group(optarg)))
            return 2;
        if (option == 's')
            selection.skipped = optarg;
        if (option == 'm')
            selection.memory = optarg;
        fails_fast |= option == 'x';
        only_lists |= option == 'l';
        only_diagnoses |= option == 'd';
        kinds = option == 'g' ? MEMORY_KINDS : kinds;
        if (option == 'f')
            setenv("MCAX_TEST_FULL", "1", 1);
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    selection.names = argv + optind;
    if (!check_selection(&selection, kinds))
        return EXIT_FAILURE;
    if (only_diagnoses)
        return print_cause() ? EXIT_SUCCESS : EXIT_FAILURE;
    if (only_lists)
        return list_cases(&selection);
    return run_survey(kinds) ? run_cases(kinds, &selection, fails_fast) : EXIT_FAILURE;
}
