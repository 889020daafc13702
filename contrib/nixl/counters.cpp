/* Formats an engine's counters as JSON, and keeps their file up to date. */
#include "counters.h"

#include "error.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mcax/component.h>
#include <random>
#include <sys/stat.h>
#include <unistd.h>

namespace mcax_nixl
{

Counters::Counters()
{
    const char *given = getenv("NIXL_MCAX_COUNTERS");
    if (!given || !*given)
        return;
    mkdir(given, 0777);
    char *folder = realpath(given, nullptr); /* the program may change its working folder */
    /* The random part keeps apart the engines of one process, and equal pids in different containers. */
    file = std::string(folder ? folder : given) + "/mcax-" + std::to_string(getpid()) + "-" +
           std::to_string(std::random_device()()) + ".json";
    free(folder);
}

Counters::Count &Counters::bytes_by(const char *path)
{
    std::lock_guard lock(paths_mutex);
    return paths[path];
}

static std::string json_string(const std::string &text)
{
    std::string json = "\"";
    for (unsigned char byte : text) {
        char letter[8];
        snprintf(letter, sizeof letter, byte < ' ' || byte == '"' || byte == '\\' ? "\\u%04x" : "%c", byte);
        json += letter;
    }
    return json + "\"";
}

/* `object` is a JSON object that still lacks its closing brace. */
static void add_member(std::string &object, const std::string &name, const std::string &json)
{
    object.append(object == "{" ? "" : ", ").append(json_string(name)).append(": ").append(json);
}

static std::string counters_of_mcax(mcax_t *mcax)
{
    std::string object = "{";
    const mcax_counter_info_t *counter;
    uint64_t count;
    for (size_t i = 0; (counter = mcax_counter_info(mcax, i)); i++)
        if (mcax_get_counter(mcax, counter->name, &count) == MCAX_OK)
            add_member(object, counter->name, std::to_string(count));
    return object + "}";
}

std::string Counters::as_json(const std::string &agent, mcax_t *mcax)
{
    std::string object = "{", by_path = "{";
    add_member(object, "agent", json_string(agent));
    add_member(object, "pid", std::to_string(getpid()));
    const std::pair<const char *, uint64_t> counts[] = {
        {"transfers", transfers},
        {"transfers_failed", transfers_failed},
        {"transfers_cancelled", transfers_cancelled},
        {"bytes_read", bytes_read},
        {"bytes_written", bytes_written},
        {"notifications_sent", notifications_sent},
        {"notifications_received", notifications_received},
        {"notifications_dropped", notifications_dropped},
    };
    for (const auto &[name, count] : counts)
        add_member(object, name, std::to_string(count));
    add_member(object, "mcax", counters_of_mcax(mcax));

    std::lock_guard lock(paths_mutex);
    for (const auto &[path, bytes] : paths)
        add_member(by_path, path, std::to_string(bytes));
    add_member(object, "bytes_by_path", by_path + "}");
    return object + "}\n";
}

/* Replaces the file by a rename, so that a reader never sees half of it. */
static bool replace_file(const std::string &path, const std::string &contents)
{
    const std::string draft = path + ".tmp";
    mcax_guard_stdio();
    FILE *file = fopen(draft.c_str(), "we");
    mcax_unguard_stdio(-1);
    if (!file)
        return false;
    bool is_written = fputs(contents.c_str(), file) >= 0;
    return fclose(file) == 0 && is_written && rename(draft.c_str(), path.c_str()) == 0;
}

void Counters::write(const std::string &agent, mcax_t *mcax)
{
    std::lock_guard lock(file_mutex);
    if (file.empty())
        return;
    std::string json = as_json(agent, mcax);
    if (json != written && !replace_file(file, json)) {
        const char *reason = strerror(errno);
        log_warning("cannot write " + file + ": " + reason + "; set NIXL_MCAX_COUNTERS to a folder that is writable");
        file.clear();
    }
    written = std::move(json);
}

} // namespace mcax_nixl
