/*
 * The probe: a program that runs experiments ("questions") on the CUDA driver, to find out what NVIDIA leaves
 * undocumented. Comparing its answers on a GPU and on the mock driver shows where the mock is wrong.
 *
 * The arguments are prefixes of the names of the questions to run; with none, all run. The main process never loads the
 * driver. Each question gets a fresh process group and a deadline, so that a crash or a hang is just an answer.
 */
#include "probe.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

enum { DEADLINE_US = 20000000, POLL_US = 5000 };

const struct question *question = &(const struct question){.name = "probe"};

static char topic_name[96];

static void print_answer(const char *name, const char *format, va_list arguments)
{
    char text[1024];
    vsnprintf(text, sizeof text, format, arguments);
    dprintf(STDOUT_FILENO, "%s.%s%s%s\t%s\n", question->name, topic_name, *topic_name ? "." : "", name, text);
}

void answer(const char *name, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_answer(name, format, arguments);
    va_end(arguments);
}

void give_up(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_answer("gave_up", format, arguments);
    va_end(arguments);
    _exit(EXIT_FAILURE);
}

void set_topic(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(topic_name, sizeof topic_name, format, arguments);
    va_end(arguments);
}

void clear_topic(void)
{
    *topic_name = '\0';
}

CUresult answer_result(const char *name, CUresult result)
{
    answer(name, "%s", result_text(result));
    return result;
}

void answer_whether(const char *name, bool yes)
{
    answer(name, "%s", yes ? "yes" : "no");
}

void require_success(CUresult result, const char *call)
{
    if (result != CUDA_SUCCESS)
        give_up("%s gave %s", call, result_text(result));
}

void require_true(bool holds, const char *condition)
{
    if (!holds)
        give_up("%s is false (errno: %s)", condition, strerror(errno));
}

double now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

/*
 * Waits for the children that waitpid selects by `children`, and returns false if one is still alive at the deadline.
 * It polls, because a process that is stuck inside the driver does not respond to signals.
 */
static bool reap_children(pid_t children, int *status)
{
    for (double deadline = now_us() + DEADLINE_US; now_us() < deadline; usleep(POLL_US))
        if (waitpid(children, status, WNOHANG) < 0)
            return true;
    return false;
}

static void run_question(void)
{
    pid_t asker = fork();
    MUST_BE_TRUE(asker >= 0);
    setpgid(asker, asker); /* both processes do this, so the group exists whichever runs first */
    if (asker == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        driver_load();
        question->ask();
        _exit(EXIT_SUCCESS);
    }

    int status = 0;
    if (!reap_children(asker, &status))
        answer("ended", "hung");
    else if (WIFSIGNALED(status))
        answer("ended", "%s", strsignal(WTERMSIG(status)));

    /* The next question must find the GPU idle and its memory returned. */
    kill(-asker, SIGKILL);
    if (!reap_children(-asker, NULL))
        answer("left_behind", "a process that SIGKILL does not end");
}

static void rpc_keep_gpu_awake(struct rpc_args *args)
{
    driver_load();
    args->result = cu.Init(0);
}

static bool is_selected(const char *name, char **prefixes)
{
    for (char **prefix = prefixes; *prefix; prefix++)
        if (strncmp(name, *prefix, strlen(*prefix)) == 0)
            return true;
    return !*prefixes;
}

int main(int argc, char **argv)
{
    static const struct question *const groups[] = {
        machine_questions,   context_questions, pointer_questions,  ipc_questions,   lifetime_questions,
        container_questions, host_questions,    ordering_questions, batch_questions, capture_questions,
        peer_questions,      vmm_questions,     timing_questions,
    };
    (void)argc;
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    /* Keep one client alive throughout. A GPU without clients may shut down, and take seconds to restart. */
    struct peer keepalive = peer_fork();
    CUresult usable = peer_call(keepalive, rpc_keep_gpu_awake, (struct rpc_args){0}).result;
    if (usable != CUDA_SUCCESS)
        give_up("cuInit gave %d: the probe needs a GPU and its driver", usable);

    size_t asked = 0;
    for (size_t i = 0; i < COUNT(groups); i++)
        for (question = groups[i]; question->name; question++)
            if (is_selected(question->name, argv + 1)) {
                run_question();
                asked++;
            }
    peer_kill(keepalive);
    if (asked == 0)
        fputs("No question's name starts with that. Give prefixes such as ipc or time.pages, or none to run all.\n",
              stderr);
    return asked ? EXIT_SUCCESS : EXIT_FAILURE;
}
