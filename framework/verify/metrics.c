/* Reading figures out of mcax_report's Prometheus text. */
#include "harness.h"

#include <stdarg.h>
#include <stdio.h>

char *take_report(const struct side *side, const char *format)
{
    char *text = NULL;
    OK(mcax_report(side->mcax, format, &text));
    return text;
}

static double add_up(const char *report, const char *family, const char *labels)
{
    double sum = 0;
    for (const char *line = report, *end; (end = strchr(line, '\n')) != NULL; line = end + 1)
        if (strncmp(line, family, strlen(family)) == 0 && line[strlen(family)] == '{' &&
            memmem(line, (size_t)(end - line), labels, strlen(labels)))
            sum += strtod(memrchr(line, ' ', (size_t)(end - line)), NULL);
    return sum;
}

uint64_t metric_of(const struct side *side, const char *family, const char *labels_format, ...)
{
    char labels[MAX_TEXT];
    va_list arguments;
    va_start(arguments, labels_format);
    vsnprintf(labels, sizeof labels, labels_format, arguments);
    va_end(arguments);
    char *report = take_report(side, "prometheus");
    const double sum = add_up(report, family, labels);
    free(report);
    return (uint64_t)(strstr(family, "_seconds") ? sum * 1000 : sum);
}
