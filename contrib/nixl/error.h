/* How the plugin fails and logs. Errors travel as exceptions up to plugin.cpp, which gives NIXL their status. */
#ifndef MCAX_NIXL_ERROR_H
#define MCAX_NIXL_ERROR_H

#include "abi.h"

#include <mcax.h>
#include <stdexcept>

namespace mcax_nixl
{

class Error : public std::runtime_error
{
  public:
    Error(Status status, const std::string &cause) : std::runtime_error(cause), status(status)
    {
    }

    /* For the call of mcax that has just failed in this thread. */
    explicit Error(mcax_status_t failure);

    Status status;
};

inline void require(mcax_status_t status)
{
    if (status != MCAX_OK)
        throw Error(status);
}

/* An agent's name for a message: in quotes, and cut if it is very long. */
std::string quoted(const std::string &name);

/* Each writes one line to stderr, with control characters escaped, since names come from peers. */
void log_info(const std::string &text) noexcept;
void log_warning(const std::string &text) noexcept;
/* Warns with "ACTION agent 'PEER': CAUSE", or without the agent if `peer` is null. It works with no memory left. */
void log_failure(const char *action, const std::string *peer, const char *cause) noexcept;

} // namespace mcax_nixl

#endif
