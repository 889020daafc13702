/* mcax verify: the behaviour suite, on whatever the parameters select. */
#include "harness.h"

#include <getopt.h>
#include <stdio.h>
#include <sys/param.h>

#define FINDINGS "MCAX_TEST_FINDINGS" /* passes the survey's answers to the cases' processes */
#define ANSWER "survey: "

enum { MAX_NAME = 100, KINDS = 3 };

static const char help[] = "Usage: mcax verify [--fail-fast] [--full] [--gpu] [--timeout SECONDS] [NAME]...\n"
                           "Check each promise of the library between processes on this machine, on the selected btl.\n"
                           "With NAMEs, check only the promises whose names contain one.\n\n"
                           "  --fail-fast  Stop at the first broken promise\n"
                           "  --full       Use ten times the rounds, and transfers past 4 GiB\n"
                           "  --gpu        Check GPU memory too\n"
                           "  --timeout    Take a wait this long for a hang; by default 20\n\n"
                           "Example:\n"
                           "  MCAX_COMPONENT_PATH=. MCAX_BTL=tcp mcax verify";

struct configuration configurations[KINDS + 1] = {
    {.name = "malloc", .memory = &heap_memory},
    {.name = "mcax_alloc", .memory = &library_memory},
    {.name = "gpu", .memory = &gpu_memory},
};

static void report_path(struct side *side)
{
    mcax_remote_t *remote = attach_offer(side);
    fprintf(stderr, ANSWER "%s %s \n", mcax_peer_transport(side->mcax, side->peer), mcax_remote_path(remote));
}

static const struct behaviour survey = {"survey", "Two processes connect, and one attaches a region of the other's.",
                                        report_path, own_region};

/* The findings are a transport and a path for each kind of memory, in order. */
static size_t apply_findings(const char *findings)
{
    static char names[KINDS][2][MAX_NAME], selection[sizeof "btl=" + MAX_NAME];
    size_t kind = 0;
    for (int used;
         findings && kind < KINDS && sscanf(findings, "%99s %99s%n", names[kind][0], names[kind][1], &used) == 2;
         kind++) {
        findings += used;
        snprintf(selection, sizeof selection, "btl=%s", names[0][0]);
        configurations[kind].settings[0] = selection; /* or a lesser btl could stand in where this one fails */
        configurations[kind].transport = names[kind][0];
        configurations[kind].path = names[kind][1];
        configurations[kind].path_without_cma = strcmp(names[kind][1], "smcuda:cma") == 0 ? "smcuda:copy" : NULL;
    }
    return kind;
}

static void print_outcome(const struct behaviour *behaviour, const char *where, enum verdict verdict,
                          const char *transcript)
{
    printf("%-7s %-16s %s: %s\n",
           verdict == PASSED    ? "ok"
           : verdict == SKIPPED ? "skipped"
                                : "BROKEN",
           where, behaviour->name, behaviour->promise);
    for (const char *line = transcript; verdict != PASSED && *line; line += strspn(line, "\n")) {
        int length = (int)strcspn(line, "\n");
        printf("        %.*s\n", length, line);
        line += length;
    }
}

static bool take_survey(size_t kinds)
{
    char findings[KINDS * 2 * MAX_NAME + 1] = "";
    for (size_t kind = 0; kind < kinds; kind++) {
        char *transcript;
        enum verdict verdict = behaviour_run(&survey, &configurations[kind], &transcript);
        const char *answer = strstr(transcript, ANSWER);
        if (verdict == PASSED && answer)
            strncat(findings, answer + strlen(ANSWER), MIN(strcspn(answer + strlen(ANSWER), "\n"), 2 * MAX_NAME));
        else
            print_outcome(&survey, configurations[kind].name, FAILED, transcript);
        free(transcript);
        if (verdict != PASSED)
            return false;
    }
    return setenv(FINDINGS, findings, 1) == 0 && apply_findings(findings) == kinds;
}

static bool is_named(const struct behaviour *behaviour, char **names)
{
    for (char **name = names; *name; name++)
        if (strstr(behaviour->name, *name))
            return true;
    return !*names;
}

static int check_promises(size_t kinds, char **names, bool fails_fast)
{
    unsigned counts[SKIPPED + 1] = {0};
    for (const struct configuration *configuration = configurations; configuration < configurations + kinds;
         configuration++) {
        if (configuration->memory == &library_memory && strstr(configuration->path, ":messages"))
            continue; /* packets treat all host memory alike */
        const struct behaviour *behaviour;
        for (size_t i = 0; (behaviour = behaviour_at(i)) && !(fails_fast && counts[FAILED]); i++) {
            if (!behaviour_applies(behaviour, configuration) || !is_named(behaviour, names))
                continue;
            char *transcript;
            enum verdict verdict = behaviour_run(behaviour, configuration, &transcript);
            print_outcome(behaviour, configuration->path, verdict, transcript);
            counts[verdict]++;
            free(transcript);
        }
    }
    printf("%u kept, %u broken, %u skipped\n", counts[PASSED], counts[FAILED], counts[SKIPPED]);
    if (counts[PASSED] + counts[FAILED] + counts[SKIPPED] == 0)
        fputs("mcax verify: no promise has such a name; run it without one to see them all\n", stderr);
    return counts[FAILED] == 0 && counts[PASSED] > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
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
    static const struct option options[] = {
        {"fail-fast", no_argument, NULL, 'x'},     {"full", no_argument, NULL, 'f'}, {"gpu", no_argument, NULL, 'g'},
        {"timeout", required_argument, NULL, 't'}, {"help", no_argument, NULL, 'h'}, {0}};
    apply_findings(getenv(FINDINGS));
    play_role_if_asked(argc, argv, &survey);

    size_t kinds = KINDS - 1;
    bool fails_fast = false;
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 'h')
            return puts(help) < 0;
        if (option == '?' || (option == 't' && !set_timeout(optarg))) {
            fputs("mcax verify: bad option or value; see 'mcax verify --help'\n", stderr);
            return 2;
        }
        fails_fast |= option == 'x';
        kinds = option == 'g' ? KINDS : kinds;
        if (option == 'f')
            setenv("MCAX_TEST_FULL", "1", 1);
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    return take_survey(kinds) ? check_promises(kinds, argv + optind, fails_fast) : EXIT_FAILURE;
}
