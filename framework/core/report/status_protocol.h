/*
 * How `mcax status` asks a context for its report. The command includes this header too, so it has only constants.
 *
 * Each context listens on an abstract Unix socket, whose name is STATUS_SOCKET_PREFIX and 16 hexadecimal digits. The
 * command finds those in /proc/net/unix. Both sides hang up unless the other's effective user is their own.
 *
 * The command sends one line: "json", "prometheus", "summary" or "text". The context answers with that text and a NUL,
 * which shows that nothing is missing, and hangs up. It answers "text" only after STATUS_RATE_MS, over which it
 * measures the rates.
 */
#ifndef CORE_REPORT_STATUS_PROTOCOL_H
#define CORE_REPORT_STATUS_PROTOCOL_H

#define STATUS_SOCKET_PREFIX "mcax-status-"
/* The heading for the lines of "summary". */
#define STATUS_COLUMNS " PEERS      MOVED UNFINISHED   OLDEST  QUEUED REVOKING  PROGRAM"

enum { STATUS_RATE_MS = 500 };

#endif
