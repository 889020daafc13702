/* Opens an engine's mcax context, and checks which components it has selected. */
#include "context.h"

#include "notifications.h"

#include <cstring>
#include <link.h>

namespace mcax_nixl
{

/* Components come by falling priority, so this is the one that mcax tries first. NULL if none is selected. */
static const char *first_selected(mcax_t *mcax, const char *framework)
{
    const mcax_component_info_t *component;
    for (size_t i = 0; (component = mcax_component_info(mcax, i)); i++)
        if (strcmp(component->framework, framework) == 0 && !component->unused_because)
            return component->name;
    return nullptr;
}

Context::Context(const InitParameters &init) : agent(init.agent)
{
    const std::string prefix = "mcax_";
    std::vector<std::string> settings;
    if (init.parameters)
        for (const auto &[name, value] : *init.parameters)
            if (name.compare(0, prefix.size(), prefix) == 0)
                settings.push_back(name.substr(prefix.size()).append("=").append(value));
    settings.push_back("max_callback_size=" + std::to_string(largest_message));

    std::vector<const char *> list(settings.size() + 1);
    for (size_t i = 0; i < settings.size(); i++)
        list[i] = settings[i].c_str();
    require(mcax_open(list.data(), &mcax));
    record_transport(first_selected(mcax, "btl"));
}

Context::~Context()
{
    mcax_close(mcax, MCAX_FOREVER);
}

void Context::require_accelerator() const
{
    if (first_selected(mcax, "accelerator"))
        return;
    std::string reasons;
    const mcax_component_info_t *component;
    for (size_t i = 0; (component = mcax_component_info(mcax, i)); i++)
        if (strcmp(component->framework, "accelerator") == 0)
            reasons.append(reasons.empty() ? "" : "; ").append(component->name).append(": ") +=
                component->unused_because;
    throw Error(Status::unsupported,
                "VRAM needs an accelerator, and none is selected (" +
                    (reasons.empty() ? "none is installed" : reasons) +
                    "); install a driver for CUDA 12 or later, and do not set the parameter accelerator");
}

/* NIXL's wheel renames its libraries, as in libucs-14c218c5.so.0, so the loader does not share that copy with mcax. */
static int is_renamed_ucx(dl_phdr_info *object, size_t, void *)
{
    return strstr(object->dlpi_name, "/libucs-") != nullptr;
}

void Context::record_transport(const char *btl)
{
    if (btl && strcmp(btl, "ucx") == 0)
        uses_ucx = true;
    warn_of_second_ucx();
}

void Context::warn_of_second_ucx()
{
    if (uses_ucx && !has_warned_of_ucx && dl_iterate_phdr(is_renamed_ucx, nullptr) && !has_warned_of_ucx.exchange(true))
        log_warning("the btl ucx starts a second copy of UCX beside NIXL's own UCX backend, which is untested on RDMA "
                    "hardware and unsafe with UCX_MEM_EVENTS set; run `mcax nixl` without --no-alias, or set "
                    "MCAX_BTL=^ucx");
}

} // namespace mcax_nixl
