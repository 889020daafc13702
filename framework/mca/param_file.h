/* The syntax of parameter files. */
#ifndef MCA_PARAM_FILE_H
#define MCA_PARAM_FILE_H

#include "mca/text.h"

/* In bytes. A file that exceeds either limit is refused with MCAX_NO_RESOURCE. */
enum { PARAM_FILE_MAX_SIZE = 1 << 20, PARAM_FILE_MAX_LINE = 8192 };

/* Called for each setting in order, with quotes and any comment removed. A failure ends the parse. */
typedef mcax_status_t param_file_setting_fn(void *arg, struct slice name, struct slice value, unsigned line);

/* Parses a file's contents, which may be arbitrary bytes. `path` is used only in error messages. */
mcax_status_t param_file_parse(const char *path, const char *data, size_t size, param_file_setting_fn *receive,
                               void *arg);
/* Reads and parses the file at `path`, which may be a pipe. */
mcax_status_t param_file_read(const char *path, param_file_setting_fn *receive, void *arg);

#endif
