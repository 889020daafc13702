/* The progress bar of `mcax fetch`, drawn on stderr if that is a terminal. */
#include "../tool.h"
#include "fetch.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <unistd.h>

enum { MAX_BAR_WIDTH = 40, DEFAULT_COLUMNS = 80, DRAWS_PER_SECOND = 10 };

/* One column less than the terminal has, because a line that wraps cannot be redrawn in place. */
static int line_width(void)
{
    struct winsize window;
    return (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : DEFAULT_COLUMNS) - 1;
}

static void draw_bar(struct progress *progress, uint64_t done)
{
    progress->last_drawn = tool_now();
    double fraction = (double)done / (double)progress->total;
    double rate = done > 0 ? (double)done / (progress->last_drawn - progress->began) : 0;

    char figures[64], bar[MAX_BAR_WIDTH + 1] = "", line[128];
    int length = snprintf(figures, sizeof figures, "%3d%% of %s %10s/s", (int)(100 * fraction),
                          tool_size_text((double)progress->total).text, tool_size_text(rate).text);
    int width = line_width();
    int cells = MIN(width - length - 3, MAX_BAR_WIDTH);
    for (int i = 0; i < cells; i++)
        bar[i] = i < (int)(fraction * cells) ? '#' : '-';
    snprintf(line, sizeof line, "[%s] %s", bar, figures);
    dprintf(STDERR_FILENO, "\r%.*s\033[K", width, cells > 0 ? line : figures);
}

void progress_begin(struct progress *progress, uint64_t total)
{
    *progress = (struct progress){.is_shown = total > 0 && isatty(STDERR_FILENO), .total = total, .began = tool_now()};
    if (progress->is_shown)
        draw_bar(progress, 0);
}

void progress_update(struct progress *progress, uint64_t done)
{
    if (progress->is_shown && tool_now() - progress->last_drawn >= 1.0 / DRAWS_PER_SECOND)
        draw_bar(progress, done);
}

void progress_end(const struct progress *progress)
{
    if (progress->is_shown)
        dprintf(STDERR_FILENO, "\r\033[K");
}
