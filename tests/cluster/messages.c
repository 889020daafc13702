/* Implements messages.h. mcax logs to descriptor 2, and the harness to the stream stderr, so the two can be parted. */
#include "messages.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static FILE *original_stream;

void begin_log_capture(void)
{
    const int file = memfd_create("log", MFD_CLOEXEC);
    FILE *copy = fdopen(dup(STDERR_FILENO), "w");
    EXPECT(file >= 0 && copy && setvbuf(copy, NULL, _IONBF, 0) == 0);
    original_stream = stderr;
    stderr = copy;
    EXPECT(dup2(file, STDERR_FILENO) == STDERR_FILENO && close(file) == 0);
}

const char *end_log_capture(void)
{
    static char text[4 * MAX_TEXT];
    memset(text, 0, sizeof text);
    FILE *copy = stderr;
    EXPECT(pread(STDERR_FILENO, text, sizeof text - 1, 0) >= 0 && dup2(fileno(copy), STDERR_FILENO) == STDERR_FILENO);
    stderr = original_stream;
    fclose(copy);
    fputs(text, stderr);
    return text;
}

void expect_log(const char *warning)
{
    const char *text = end_log_capture();
    set_failure_note("the log must have: %s", warning ? warning : "nothing");
    EXPECT(warning ? strstr(text, warning) && strchr(text, '\n') == text + strlen(text) - 1 : !*text);
}

void expect_in_error(const char *part)
{
    set_failure_note("%s", part);
    EXPECT(*part == '!' ? !strstr(mcax_last_error(), part + 1) : strstr(mcax_last_error(), part) != NULL);
}
