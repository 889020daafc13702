/* The syntax of parameter files. */
#ifndef MCA_PARAM_FILE_H
#define MCA_PARAM_FILE_H

#include "mca/text.h"

/* In bytes. A file that exceeds either limit is refused with MCAX_NO_RESOURCE. */
enum { PARAM_FILE_MAX_SIZE = 1 << 20, PARAM_FILE_MAX_LINE = 8192 };

/* A setting or an -x option, with quotes and any comment removed. */
struct param_file_entry {
    struct slice name, value;
    unsigned line;
    bool is_variable;        /* it is "-x NAME=VALUE", or "-x NAME", whose value.start is NULL */
    bool follows_bare_value; /* a variable that stands after the unquoted value of an --mca option */
    struct slice options;    /* of such an --mca option, the -x options after its value; otherwise empty */
};

struct param_file_reader {
    /* Called for each entry in order. A failure ends the parse. */
    mcax_status_t (*receive)(void *arg, const struct param_file_entry *entry);
    /* Optional. Called for a bad line, with mcax_last_error set. If it returns MCAX_OK, the parse goes on. */
    mcax_status_t (*on_bad_line)(void *arg);
    void *arg;
};

/* Parses a file's contents, which may be arbitrary bytes. `path` is used only in error messages. */
mcax_status_t param_file_parse(const char *path, const char *data, size_t size, const struct param_file_reader *reader);
/* Reads and parses the file at `path`, which may be a pipe. */
mcax_status_t param_file_read(const char *path, const struct param_file_reader *reader);

#endif
