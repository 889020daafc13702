/* Finds the GNU build id of the libnixl that is loading the plugin, and looks it up in `mcax-builds`. */
#include "builds.h"

#include "error.h"

#include <climits>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <fstream>
#include <link.h>

namespace mcax_nixl
{

/* Returns the build id in hexadecimal, or "" if this PT_NOTE segment has none. */
static std::string build_id_in(const char *notes, size_t size, size_t alignment)
{
    auto aligned = [&](size_t offset) { return (offset + alignment - 1) / alignment * alignment; };
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= size;) {
        const auto *note = reinterpret_cast<const ElfW(Nhdr) *>(notes + at);
        const size_t name = at + sizeof *note, contents = aligned(name + note->n_namesz);
        at = aligned(contents + note->n_descsz);
        if (note->n_type != NT_GNU_BUILD_ID || strncmp(notes + name, "GNU", note->n_namesz) != 0)
            continue;
        std::string id;
        for (unsigned char byte : std::string_view(notes + contents, note->n_descsz))
            id.append({"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]});
        return id;
    }
    return "";
}

/* Returns the build id of the loaded object that contains the address. */
static std::string build_id_at(const void *address)
{
    struct Search {
        uintptr_t address;
        dl_phdr_info object;
    } search = {reinterpret_cast<uintptr_t>(address), {}};
    dl_iterate_phdr(
        [](dl_phdr_info *object, size_t, void *argument) {
            auto *search = static_cast<Search *>(argument);
            for (const auto *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
                if (segment->p_type == PT_LOAD &&
                    search->address - (object->dlpi_addr + segment->p_vaddr) < segment->p_memsz)
                    search->object = *object;
            return 0;
        },
        &search);

    const dl_phdr_info &object = search.object;
    std::string id;
    for (const auto *segment = object.dlpi_phdr; id.empty() && segment < object.dlpi_phdr + object.dlpi_phnum;
         segment++)
        if (segment->p_type == PT_NOTE)
            id = build_id_in(reinterpret_cast<const char *>(object.dlpi_addr + segment->p_vaddr), segment->p_memsz,
                             segment->p_align == 8 ? 8 : 4);
    return id;
}

static std::string file_at(const void *address)
{
    Dl_info object;
    return dladdr(address, &object) ? object.dli_fname : "";
}

/* Paths are plain strings, because the libstdc++ of the oldest systems that the wheel serves has no std::filesystem. */
static std::string sibling_of(const std::string &file, const char *name)
{
    return file.substr(0, file.rfind('/') + 1) + name;
}

/* Returns 0 for a build that is not listed. Each line begins with a build id and its API version, or with #. */
static int listed_api_version(const std::string &id, const std::string &plugin)
{
    std::ifstream list(sibling_of(plugin, "mcax-builds"));
    for (std::string line; !id.empty() && getline(list, line);)
        if (line.substr(0, line.find_first_of(" \t\r")) == id)
            return static_cast<int>(strtol(line.c_str() + id.size(), nullptr, 10));
    return 0;
}

/* NIXL has no call that returns its release. In libnixl_common.so, the string after "NIXL version: " is the number. */
static std::string release_of(const std::string &libnixl)
{
    std::ifstream library(sibling_of(libnixl, "libnixl_common.so"), std::ios::binary);
    std::string text;
    while (getline(library, text, '\0') && text != "NIXL version: ")
        continue;
    while (getline(library, text, '\0') && text.empty())
        continue;
    return library ? "NIXL " + text : "this NIXL";
}

int require_known_build(const void *caller)
{
    const std::string id = build_id_at(caller);
    const std::string link = file_at(reinterpret_cast<const void *>(require_known_build)), libnixl = file_at(caller);
    if (const int version = listed_api_version(id, link))
        return version;
    char target[PATH_MAX];
    if (const int version = realpath(link.c_str(), target) ? listed_api_version(id, target) : 0)
        return version;
    throw Error(Status::mismatch, release_of(libnixl) + " (" + libnixl + ", build id " + (id.empty() ? "none" : id) +
                                      ") has not been tried with it, and may have another layout; start the program "
                                      "with `mcax nixl`, which tries it, or run `mcax nixl --env` again");
}

} // namespace mcax_nixl
