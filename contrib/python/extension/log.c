/*
 * Carries the log of every context to Python.
 *
 * The library logs from any thread, perhaps under a context's lock, for which a thread that holds the GIL may be
 * waiting. So its callback never takes the GIL, and only appends the line to one queue for the whole process. The
 * delivery thread takes lines from there and calls Python, with no other lock held. It is started by the first line,
 * and ends after a second without any. It is not one of Python's threads, so that it costs nothing until something is
 * logged, and is a real thread under gevent too.
 *
 * `queue.mutex` guards the queue. Nothing waits for the GIL or writes to a file while holding it.
 */
#include "core.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

/* Warnings have room of their own, so that a flood of other lines cannot push them out. */
enum { MAX_QUEUED_LINES = 10000, ROOM_FOR_WARNINGS = 1000, WARNING_LEVEL = 0, IDLE_MS = 1000 };

struct line {
    struct line *next;
    int level;
    uint64_t dropped_after; /* how many lines were dropped while this was the newest */
    char text[];
};

static struct queue {
    pthread_mutex_t mutex;
    pthread_cond_t has_lines, has_advanced;
    struct line *oldest, *newest;
    size_t length;
    uint64_t added, delivered; /* a line counts as delivered once Python has returned from it */
    bool has_thread;
} queue = {.mutex = PTHREAD_MUTEX_INITIALIZER,
           .has_lines = PTHREAD_COND_INITIALIZER,
           .has_advanced = PTHREAD_COND_INITIALIZER};

static bool has_ended;    /* Python is exiting, so lines go to stderr; guarded by the mutex */
static PyObject *deliver; /* set at import, before any context exists */
static _Thread_local bool is_delivery_thread;

static void write_to_stderr(const char *text)
{
    const struct iovec parts[] = {{(char *)text, strlen(text)}, {"\n", 1}};
    TEMP_FAILURE_RETRY(writev(STDERR_FILENO, parts, 2));
}

static struct timespec after_ms(int milliseconds)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const int64_t nanoseconds = now.tv_nsec + milliseconds * INT64_C(1000000);
    return (struct timespec){now.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

/* ---- The delivery thread ---- */

static void call_python(const struct line *line)
{
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(deliver, "iyK", line->level, line->text, line->dropped_after);
    if (!result)
        PyErr_WriteUnraisable(deliver);
    Py_XDECREF(result);
    PyGILState_Release(state);
}

/* Returns NULL if no line comes for a while. The caller holds the mutex. */
static struct line *take_line(void)
{
    const struct timespec deadline = after_ms(IDLE_MS);
    while (!queue.oldest)
        if (pthread_cond_timedwait(&queue.has_lines, &queue.mutex, &deadline) != 0 && !queue.oldest)
            return NULL;
    struct line *line = queue.oldest;
    queue.oldest = line->next;
    queue.length--;
    return line;
}

static void *run_delivery_thread(void *unused)
{
    is_delivery_thread = true;
    pthread_setname_np(pthread_self(), "mcax-log");
    pthread_mutex_lock(&queue.mutex);
    for (struct line *line; (line = take_line());) {
        pthread_mutex_unlock(&queue.mutex);
        call_python(line);
        free(line);
        pthread_mutex_lock(&queue.mutex);
        queue.delivered++;
        pthread_cond_broadcast(&queue.has_advanced);
    }
    queue.has_thread = false;
    pthread_mutex_unlock(&queue.mutex);
    return unused;
}

/* The thread blocks every signal, so that signals go on interrupting the waits of the application's threads. */
static bool start_delivery_thread(void)
{
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    queue.has_thread = pthread_create(&thread, NULL, run_delivery_thread, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (queue.has_thread)
        pthread_detach(thread);
    return queue.has_thread;
}

/* ---- The library's side ---- */

/* Returns false if the line has been neither queued nor counted as dropped. The caller holds the mutex. */
static bool add_line(int level, const char *text)
{
    if (has_ended || (!queue.has_thread && !start_delivery_thread()))
        return false;
    if (queue.length >= MAX_QUEUED_LINES + (level == WARNING_LEVEL ? ROOM_FOR_WARNINGS : 0)) {
        queue.newest->dropped_after++;
        return true;
    }
    const size_t size = strlen(text) + 1;
    struct line *line = malloc(sizeof *line + size);
    if (!line)
        return false;
    *line = (struct line){.level = level};
    memcpy(line->text, text, size);
    *(queue.oldest ? &queue.newest->next : &queue.oldest) = line;
    queue.newest = line;
    queue.length++;
    queue.added++;
    pthread_cond_signal(&queue.has_lines);
    return true;
}

void log_queue_line(void *arg __attribute__((unused)), int level, const char *text)
{
    pthread_mutex_lock(&queue.mutex);
    const bool is_taken = add_line(level, text);
    pthread_mutex_unlock(&queue.mutex);
    if (!is_taken)
        write_to_stderr(text);
}

/* The parent delivers the lines that were queued. Another thread may have been changing them, so they are not freed. */
void log_reset_after_fork(void)
{
    queue = (struct queue){.mutex = PTHREAD_MUTEX_INITIALIZER,
                           .has_lines = PTHREAD_COND_INITIALIZER,
                           .has_advanced = PTHREAD_COND_INITIALIZER};
}

void log_end(void)
{
    pthread_mutex_lock(&queue.mutex);
    struct line *line = queue.oldest;
    queue.oldest = NULL;
    queue.added -= queue.length;
    queue.length = 0;
    has_ended = true;
    pthread_mutex_unlock(&queue.mutex);
    for (struct line *next; line; line = next) {
        write_to_stderr(line->text);
        next = line->next;
        free(line);
    }
}

/* ---- Python's side ---- */

FUNCTION(on_log)
{
    PyObject *function;
    if (!PyArg_ParseTuple(args, "O", &function))
        return NULL;
    deliver = Py_NewRef(function);
    Py_RETURN_NONE;
}

static uint64_t wait_for_delivery(int timeout_ms)
{
    const struct timespec deadline = after_ms(timeout_ms);
    pthread_mutex_lock(&queue.mutex);
    const uint64_t wanted = is_delivery_thread ? 0 : queue.added; /* a handler must not wait for itself */
    while (queue.delivered < wanted && pthread_cond_timedwait(&queue.has_advanced, &queue.mutex, &deadline) == 0)
        continue;
    const uint64_t left = queue.delivered < wanted ? wanted - queue.delivered : 0;
    pthread_mutex_unlock(&queue.mutex);
    return left;
}

/* Waits until the lines that are queued now have been delivered, and returns how many of them have not. */
FUNCTION(flush_log)
{
    int timeout_ms;
    if (!PyArg_ParseTuple(args, "i", &timeout_ms))
        return NULL;
    PyThreadState *state = PyEval_SaveThread();
    const uint64_t left = wait_for_delivery(timeout_ms);
    PyEval_RestoreThread(state);
    return PyLong_FromUnsignedLongLong(left);
}

FUNCTION(end_log)
{
    if (!PyArg_ParseTuple(args, ""))
        return NULL;
    log_end();
    Py_RETURN_NONE;
}

PyMethodDef log_functions[] = {EXPORT(on_log), EXPORT(flush_log), EXPORT(end_log), {0}};
