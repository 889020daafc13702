/* `mcax status`: its options, and showing the answers. */
#include "status.h"

#include "../../core/report/status_protocol.h"

#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Goes under STATUS_COLUMNS, up to the program. */
#define STATUS_UNKNOWN_COLUMNS "     -          -          -        -       -        -  "

static const char help[] =
    "Usage: mcax status [PID] [--watch] [--json | --prometheus]\n"
    "List this user's live contexts, or show those of one process: their peers, paths and rates, oldest\n"
    "operations, queued tags and unconfirmed revocations. It works while the application is blocked.\n\n"
    "Options:\n"
    "  --watch       Show it again every second, until interrupted or the process has no context left\n"
    "  --json        Print each context's whole report, as one line of JSON\n"
    "  --prometheus  Print the reports in Prometheus's text format\n"
    "  -h, --help    Show this help\n\n"
    "Example:\n"
    "  mcax status --watch \"$(pgrep -n -f decode.py)\"";

struct plan {
    pid_t pid; /* 0 for every process */
    bool is_watching;
    const struct view *view;
};

/* ---- Views. Each shows the answers that have a text ---- */

static void show_each(const struct answers *answers)
{
    for (size_t i = 0; i < answers->count; i++)
        fputs(answers->list[i].text ? answers->list[i].text : "", stdout);
}

static void show_paragraphs(const struct answers *answers)
{
    for (size_t i = 0; i < answers->count; i++)
        if (answers->list[i].text)
            printf("%s%s", i > 0 ? "\n" : "", answers->list[i].text);
}

/* A stopped process has one row, however many contexts it has. */
static void show_list(const struct answers *answers)
{
    printf("%8s %s\n", "PID", STATUS_COLUMNS);
    for (const struct answer *answer = answers->list; answer < answers->list + answers->count; answer++)
        if (answer->text)
            printf("%8d %s", answer->pid, answer->text);
        else if (answer->is_stopped && (answer == answers->list || answer[-1].pid != answer->pid))
            printf("%8d %s%s (stopped)\n", answer->pid, STATUS_UNKNOWN_COLUMNS, answer->program);
}

/* The samples of the family with this heading, which is its first line; or NULL. */
static const char *find_family(const char *report, const char *heading)
{
    const char *found = report ? memmem(report, strlen(report), heading, strcspn(heading, "\n") + 1) : NULL;
    return found ? strchrnul(strchrnul(found, '\n') + 1, '\n') + 1 : NULL;
}

static const char *next_family(const char *at)
{
    const char *next = strstr(at, "\n# HELP ");
    return next ? next + 1 : strchr(at, '\0');
}

/* Prometheus wants each family once, with all of its samples. The first report decides which families there are. */
static void show_merged(const struct answers *answers)
{
    const struct answer *first = answers->list, *end = first + answers->count;
    while (first < end && !first->text)
        first++;
    for (const char *family = first < end ? first->text : ""; *family; family = next_family(family)) {
        fwrite(family, 1, (size_t)(next_family(family) - family), stdout);
        for (const struct answer *other = first + 1; other < end; other++) {
            const char *samples = find_family(other->text, family);
            if (samples)
                fwrite(samples, 1, (size_t)(next_family(samples - 1) - samples), stdout);
        }
    }
}

static const struct view {
    const char *request;
    void (*show)(const struct answers *answers);
    bool is_for_people;
} list_view = {"summary\n", show_list, true}, text_view = {"text\n", show_paragraphs, true},
  json_view = {"json\n", show_each, false}, prometheus_view = {"prometheus\n", show_merged, false};

/* ---- Running ---- */

static int fail_no_context(pid_t pid)
{
    if (kill(pid, 0) < 0)
        return tool_fail("cannot ask process %d: %m; `mcax status` lists those that you can", pid);
    return tool_fail("process %d has no open context that this user can ask. If it is another user's, run this as "
                     "that user; if it is in a container, run this there, or under `nsenter --net --target %d`",
                     pid, pid);
}

/* Sets *is_there to whether any context was found. */
static int show_once(const struct plan *plan, bool *is_there)
{
    struct answers answers;
    int result = ask_contexts(plan->pid, plan->view->request, &answers);
    *is_there = answers.count > 0;
    if (result == TOOL_OK && (*is_there || plan->pid == 0)) {
        if (plan->is_watching && plan->view->is_for_people)
            fputs(isatty(STDOUT_FILENO) ? "\033[H\033[J" : "\n", stdout);
        plan->view->show(&answers);
        fflush(stdout);
        for (const struct answer *answer = answers.list; answer < answers.list + answers.count; answer++)
            if (!answer->text)
                result = tool_fail("process %d %s", answer->pid, answer->silence);
    }
    free_answers(&answers);
    return result;
}

/* A process that does not answer may do so later, so watching goes on. */
static int show(const struct plan *plan)
{
    bool is_there;
    int result = show_once(plan, &is_there);
    if (result == TOOL_OK && plan->pid != 0 && !is_there)
        return fail_no_context(plan->pid);
    while (plan->is_watching && (is_there || (plan->pid == 0 && result == TOOL_OK)) && !ferror(stdout)) {
        usleep(1000 * (plan->view == &text_view ? 1000 - STATUS_RATE_MS : 1000));
        result = show_once(plan, &is_there);
    }
    return result;
}

int status_main(int argc, char **argv, const char *const *settings)
{
    static const struct option options[] = {{"watch", no_argument, NULL, 'w'},
                                            {"json", no_argument, NULL, 'j'},
                                            {"prometheus", no_argument, NULL, 'p'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    (void)settings; /* it opens no context */
    struct plan plan = {0};
    for (int option; (option = tool_next_option(argc, argv, options)) != -1;) {
        const struct view *view = option == 'j' ? &json_view : option == 'p' ? &prometheus_view : NULL;
        if (view && plan.view && view != plan.view)
            return tool_bad_usage("give either --json or --prometheus");
        if (!view && option != 'w')
            return tool_help_or_bad_option(option, help);
        plan.view = view ? view : plan.view;
        plan.is_watching |= option == 'w';
    }
    if (argc - optind > 1)
        return tool_bad_usage("name one process, or none to list them all");
    if (optind < argc) {
        char *end;
        const long pid = strtol(argv[optind], &end, 10);
        if (pid <= 0 || pid > INT_MAX || end[strspn(end, " \t\r\n")] != '\0')
            return tool_bad_usage("'%s' is not a process id", argv[optind]);
        plan.pid = (pid_t)pid;
    }
    if (!plan.view)
        plan.view = plan.pid != 0 ? &text_view : &list_view;
    return show(&plan);
}
