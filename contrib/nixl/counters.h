/* What one engine has done. With NIXL_MCAX_COUNTERS set to a folder, each engine keeps a JSON file of it there. */
#ifndef MCAX_NIXL_COUNTERS_H
#define MCAX_NIXL_COUNTERS_H

#include <atomic>
#include <map>
#include <mcax.h>
#include <mutex>
#include <string>

namespace mcax_nixl
{

/* Any thread may count. docs/nixl.md says what each means. */
class Counters
{
  public:
    using Count = std::atomic<uint64_t>;

    Counters();

    /* The bytes of successful transfers that went by this path. The reference stays valid. */
    Count &bytes_by(const char *path);

    /* Replaces the file, if one was asked for and a count has changed. It includes the counters of mcax itself. */
    void write(const std::string &agent, mcax_t *mcax);

    Count transfers{}, transfers_failed{}, transfers_cancelled{}, bytes_read{}, bytes_written{};
    Count notifications_sent{}, notifications_received{}, notifications_dropped{};

  private:
    std::string as_json(const std::string &agent, mcax_t *mcax);

    std::mutex paths_mutex;
    std::map<std::string, Count> paths;

    std::mutex file_mutex;
    std::string file;    /* empty if none is wanted */
    std::string written; /* its contents */
};

} // namespace mcax_nixl

#endif
