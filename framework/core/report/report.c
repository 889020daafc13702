/* mcax_report, and the file that report_dir asks for. */
#include "core/report/report.h"

#include "core/report/format.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

void report_init(mcax_t *mcax)
{
    static _Atomic unsigned contexts_opened;
    struct report *report = report_of(mcax);
    report->context_number = ++contexts_opened;
    report->opened_at = clock_now();
    pthread_mutex_init(&report->mutex, NULL);
}

void report_destroy(mcax_t *mcax)
{
    pthread_mutex_destroy(&report_of(mcax)->mutex);
    free(report_of(mcax)->folder);
}

mcax_status_t mcax_report(mcax_t *mcax, const char *format, char **text)
{
    if (text)
        *text = NULL;
    if (!mcax || !format || !text)
        return fail_null(!mcax ? "mcax" : !format ? "format" : "text");
    if (!format_by_name(format))
        return mcax_fail(MCAX_INVALID, "a report's format is \"json\", \"prometheus\" or \"text\", not \"%.40s\"",
                         format);
    /* A small message wakes no thread, so it stays in the btl until someone polls. `mcax status` wakes one itself. */
    struct thread *thread = progress_enter(mcax);
    progress_poll(mcax);
    progress_leave(mcax, thread, MCAX_OK);
    return format_report(mcax, format_by_name(format), NULL, text);
}

/* ---- report_dir ---- */

/* The path is made absolute now, since the application may change its working folder. */
mcax_status_t report_open_folder(mcax_t *mcax)
{
    const char *given = mcax->config.report_dir;
    if (!*given)
        return MCAX_OK;
    char *folder = report_of(mcax)->folder = realpath(given, NULL);
    struct stat kind;
    if (folder && stat(folder, &kind) == 0 && S_ISDIR(kind.st_mode) && access(folder, W_OK) == 0)
        return MCAX_OK;
    return mcax_fail(MCAX_INVALID, "report_dir must name a folder that exists and can be written, but is %s", given);
}

/* The name gets a random part, since containers repeat host names and pids, and no earlier report may be lost. */
static bool write_new_file(const mcax_t *mcax, const char *text)
{
    static const char suffix[] = ".json";
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/mcax-%s-%d-XXXXXX%s", report_of(mcax)->folder,
                   identity_printable_host(mcax->host_name).text, mcax->pid, suffix);
    struct private_fd file;
    private_fd_prepare();
    const bool is_written =
        private_fd_adopt(&file, mkostemps(path, sizeof suffix - 1, O_CLOEXEC)) && dprintf(file.fd, "%s", text) >= 0;
    private_fd_close(&file);
    return is_written;
}

void report_write_file(mcax_t *mcax)
{
    struct report *report = report_of(mcax);
    if (!report->folder || atomic_exchange(&report->has_written_file, true))
        return;
    char *text;
    mca_error_divert();
    if (format_report(mcax, format_json, NULL, &text) != MCAX_OK || !write_new_file(mcax, text))
        mcax_log(mcax->instance, MCAX_LOG_WARNING, "cannot write the report into %s (see report_dir): %m",
                 report->folder);
    mca_error_undivert();
    free(text);
}
