/* Finds and loads components: first those that are linked into the application, then the plugins in each folder. */
#include "mca/internal.h"
#include "mca/plugin.h"
#include "mca/text.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <utlist.h>

/*
 * The components from mcax_add_component. Entries are pushed with compare-and-swap and never removed. The list has no
 * lock, so that a constructor can add to it while another thread is loading a plugin.
 */
static struct linked_in {
    const mcax_component_t *descriptor;
    struct linked_in *next;
} * _Atomic linked_in;

static bool is_valid_name(const char *name)
{
    return name && *name && name[strspn(name, TEXT_NAME_LETTERS)] == '\0';
}

/* The checks that apply to every framework. A field is read only after `size` has shown that it exists. */
static mcax_status_t check_descriptor(const mcax_component_t *descriptor)
{
    if (descriptor->size >= offsetof(mcax_component_t, framework_abi) && descriptor->core_abi != MCAX_CORE_ABI)
        return mcax_fail(MCAX_INVALID, "it was built for core ABI %u, and mcax %s has %d; rebuild it",
                         descriptor->core_abi, mcax_version(), MCAX_CORE_ABI);
    if (descriptor->size < offsetof(mcax_component_t, params))
        return mcax_fail(MCAX_INVALID, "its descriptor, of size %u, is too small; begin it with MCAX_COMPONENT",
                         descriptor->size);
    if (!is_valid_name(descriptor->framework) || !is_valid_name(descriptor->name))
        return mcax_fail(MCAX_INVALID, "its framework and name must be made of lower-case letters, digits and '_'");
    if (!descriptor->ops)
        return mcax_fail(MCAX_INVALID, "it has no table of operations");
    return MCAX_OK;
}

static bool has_name(const mcax_component_t *descriptor, const char *framework, const char *name)
{
    return strcmp(descriptor->framework, framework) == 0 && strcmp(descriptor->name, name) == 0;
}

static const struct mca_framework *find_framework(const struct mca_framework *frameworks, const char *name)
{
    while (frameworks->name && strcmp(frameworks->name, name) != 0)
        frameworks++;
    return frameworks->name ? frameworks : NULL;
}

/* Such as "accelerator, rcache, btl, launch". */
struct framework_names {
    char text[128];
};

static struct framework_names list_frameworks(const struct mca_framework *frameworks)
{
    struct framework_names names = {""};
    for (size_t length = 0; frameworks->name; frameworks++, length = strlen(names.text))
        snprintf(names.text + length, sizeof(names.text) - length, "%s%s", length ? ", " : "", frameworks->name);
    return names;
}

mcax_status_t mca_add_component(const struct mca_framework *frameworks, const mcax_component_t *component)
{
    if (!component)
        return mcax_fail(MCAX_INVALID, "mcax_add_component needs a descriptor");
    if (check_descriptor(component) != MCAX_OK)
        return mcax_fail(MCAX_INVALID, "cannot add the component: %s", mcax_last_error());
    if (!find_framework(frameworks, component->framework))
        return mcax_fail(
            MCAX_INVALID,
            "cannot add the component %s: there is no framework %s, and none can be added; the frameworks are %s",
            component->name, component->framework, list_frameworks(frameworks).text);

    struct linked_in *entry = malloc(sizeof(*entry));
    if (!entry)
        return mcax_fail_errno("cannot add the component %s", component->name);
    *entry = (struct linked_in){component, atomic_load(&linked_in)};
    do {
        for (const struct linked_in *other = entry->next; other; other = other->next) {
            if (!has_name(other->descriptor, component->framework, component->name))
                continue;
            free(entry);
            if (other->descriptor == component)
                return MCAX_OK;
            return mcax_fail(MCAX_INVALID, "another %s called %s was added already", component->framework,
                             component->name);
        }
    } while (!atomic_compare_exchange_weak(&linked_in, &entry->next, entry));
    return MCAX_OK;
}

static mcax_status_t add_found(struct mca *mca, struct component **found, const struct mca_framework *framework,
                               const char *name, const char *file, const mcax_component_t *exported)
{
    /* Skip a file that was found before, since the search path can list a folder twice. */
    struct component *component;
    DL_FOREACH(*found, component)
        if (!exported && strcmp(component->instance.info.file, file) == 0)
            return MCAX_OK;

    component = arena_alloc(&mca->arena, sizeof(*component));
    if (!component)
        return arena_failure();
    component->instance.mca = mca;
    component->instance.info =
        (mcax_component_info_t){.framework = framework->name, .name = name, .version = "", .file = file};
    component->framework = framework;
    component->exported = exported;
    DL_APPEND(*found, component);
    return arena_status(&mca->arena);
}

static mcax_status_t scan_linked_in(struct mca *mca, const struct mca_framework *frameworks, struct component **found)
{
    mcax_status_t status = MCAX_OK;
    for (const struct linked_in *entry = atomic_load(&linked_in); status == MCAX_OK && entry; entry = entry->next) {
        const mcax_component_t *descriptor = entry->descriptor;
        status = add_found(mca, found, find_framework(frameworks, descriptor->framework), descriptor->name,
                           "(linked in)", descriptor);
    }
    return status;
}

/* Whether `file` is mcax_<framework>_<name>.so. */
static bool is_plugin_of(const struct mca_framework *framework, const char *file, struct slice *name)
{
    *name = slice_of(file);
    if (!slice_take(name, "mcax_") || !slice_take(name, framework->name) || !slice_take(name, "_"))
        return false;
    name->end = name->start + strspn(name->start, TEXT_NAME_LETTERS);
    return !slice_is_empty(*name) && strcmp(name->end, ".so") == 0;
}

/* For a file that is no framework's plugin. Others than those that are named like one may be its libraries. */
static void warn_if_named_like_plugin(struct mca *mca, const struct mca_framework *frameworks, const char *folder,
                                      const char *file)
{
    if (fnmatch("?(lib)mcax_?*_?*.so", file, FNM_EXTMATCH) != 0)
        return;
    const char *start = strchr(file, '_') + 1;
    const char *framework = arena_copy(&mca->arena, start, strcspn(start, "_"));
    if (find_framework(frameworks, framework))
        mcax_log(&mca->core, MCAX_LOG_WARNING,
                 "skipping %s/%s: a plugin's file must be named mcax_%s_NAME.so, with a NAME of lower-case letters, "
                 "digits and '_'",
                 folder, file, framework);
    else if (*file == 'm')
        mcax_log(&mca->core, MCAX_LOG_WARNING,
                 "skipping %s/%s: there is no framework %s, and none can be added; the frameworks are %s", folder, file,
                 framework, list_frameworks(frameworks).text);
}

/* For a path whose last part does not exist: "; the nearest is PATH" if its parent holds a similar name, or else "". */
static const char *suggest_folder(struct arena *arena, const char *path)
{
    const char *end = strchr(path, '\0');
    while (end > path + 1 && end[-1] == '/')
        end--;
    const char *slash = memrchr(path, '/', (size_t)(end - path)), *start = slash ? slash + 1 : path;
    const char *parent = arena_copy(arena, path, (size_t)(start - path));
    const char *written = arena_copy(arena, start, (size_t)(end - start)), *suggestion = "";

    DIR *listing = opendir(*parent ? parent : ".");
    if (!listing)
        return "";
    unsigned least = UINT_MAX;
    for (const struct dirent *file; (file = readdir(listing));) {
        const unsigned distance = text_distance(written, file->d_name);
        if (distance > 0 && distance < least && text_is_slip(distance, file->d_name) && file->d_type != DT_REG &&
            *file->d_name != '.') {
            least = distance;
            suggestion = arena_printf(arena, "; the nearest is %s%s", parent, file->d_name);
        }
    }
    closedir(listing);
    return suggestion;
}

/* The installation's own folder may be missing, as in a build with no components. One that the user named should not.
 */
static mcax_status_t report_unreadable_folder(struct mca *mca, const char *folder)
{
    const int error = errno;
    if (mcax_fail_errno("cannot look for plugins in %s", folder) == MCAX_NO_RESOURCE)
        return MCAX_NO_RESOURCE;
    if (folder == mca->install.plugins) {
        mcax_log(&mca->core, MCAX_LOG_INFO, "%s", mcax_last_error());
        return MCAX_OK;
    }
    const char *advice = error == ENOTDIR  ? "; name the folder that holds the plugin"
                         : error == ENOENT ? suggest_folder(&mca->arena, folder)
                                           : "";
    mcax_log(&mca->core, MCAX_LOG_WARNING, "component_path, from %s: %s%s",
             registry_find(mca, "component_path")->info.source, mcax_last_error(), advice);
    return MCAX_OK;
}

static mcax_status_t scan_folder(struct mca *mca, const struct mca_framework *frameworks, const char *folder,
                                 struct component **found)
{
    char absolute[PATH_MAX];
    DIR *listing = realpath(folder, absolute) ? opendir(absolute) : NULL;
    if (!listing)
        return report_unreadable_folder(mca, folder);

    mcax_status_t status = MCAX_OK;
    for (const struct dirent *file; status == MCAX_OK && (file = readdir(listing));) {
        struct slice name;
        const struct mca_framework *framework = frameworks;
        while (framework->name && !is_plugin_of(framework, file->d_name, &name))
            framework++;
        if (framework->name)
            status = add_found(mca, found, framework, slice_copy(&mca->arena, name),
                               arena_printf(&mca->arena, "%s/%s", absolute, file->d_name), NULL);
        else
            warn_if_named_like_plugin(mca, frameworks, absolute, file->d_name);
    }
    closedir(listing);
    return status;
}

/* The sort is stable, so the order of the folders survives among components of one name. */
static int compare_names(const struct component *left, const struct component *right)
{
    return strcmp(left->instance.info.name, right->instance.info.name);
}

mcax_status_t repository_scan(struct mca *mca, const struct mca_framework *frameworks, struct component **found)
{
    mcax_status_t status = scan_linked_in(mca, frameworks, found);
    for (const char *const *folder = mca->config.component_path; status == MCAX_OK && *folder; folder++)
        status = scan_folder(mca, frameworks, *folder, found);
    if (status == MCAX_OK)
        status = scan_folder(mca, frameworks, mca->install.plugins, found);
    DL_SORT(*found, compare_names);
    return status;
}

const char *repository_folders(struct mca *mca)
{
    const char *named = registry_find(mca, "component_path")->info.value;
    return arena_printf(&mca->arena, "%s%s%s", named, *named ? ":" : "", mca->install.plugins);
}

/*
 * Validates the descriptor, and copies it and its table of operations. The copies are cut, or padded with zeros, to the
 * sizes that this library knows.
 */
static mcax_status_t copy_and_check_descriptor(struct component *component)
{
    const struct mca_framework *framework = component->framework;
    const mcax_component_t *exported = component->exported;
    mcax_instance_t *instance = &component->instance;

    mcax_status_t status = check_descriptor(exported);
    if (status != MCAX_OK)
        return status;
    if (!has_name(exported, framework->name, instance->info.name))
        return mcax_fail(MCAX_INVALID, "its descriptor names it %s %s, which does not match its file name",
                         exported->framework, exported->name);
    if (exported->framework_abi != framework->abi)
        return mcax_fail(MCAX_INVALID, "it was built for %s ABI %u, and mcax %s has %u; rebuild it", framework->name,
                         exported->framework_abi, mcax_version(), framework->abi);
    if (framework->built_in && strcmp(exported->name, framework->built_in) == 0)
        return mcax_fail(MCAX_INVALID, "the name %s belongs to the library", exported->name);
    memcpy(&component->descriptor, exported, MIN(exported->size, sizeof(*exported)));

    void *ops = arena_alloc(&instance->mca->arena, framework->ops_size);
    if (!ops)
        return arena_failure();
    instance->ops = memcpy(ops, exported->ops, MIN(*(const uint32_t *)exported->ops, framework->ops_size));
    if (framework->check_ops && framework->check_ops(ops) != MCAX_OK)
        return MCAX_INVALID;
    return registry_check(instance->mca, &instance->info, component->descriptor.params,
                          component->descriptor.config_size);
}

mcax_status_t repository_load(struct component *component)
{
    mcax_component_info_t *info = &component->instance.info;
    if (!component->exported) {
        struct arena *arena = &component->instance.mca->arena;
        const char *symbol = arena_printf(arena, "mcax_%s_%s_component", info->framework, info->name);
        const void *address = NULL;
        mcax_status_t status =
            arena->ran_out ? arena_failure() : plugin_load(info->file, symbol, &component->plugin, &address);
        if (status != MCAX_OK)
            return status;
        component->exported = address;
    }

    mcax_status_t status = copy_and_check_descriptor(component);
    if (status != MCAX_OK) {
        repository_unload(component);
        return status;
    }
    component->is_loaded = true;
    info->version = component->descriptor.version ? component->descriptor.version : "";
    return MCAX_OK;
}

void repository_unload(struct component *component)
{
    if (component->plugin)
        plugin_unload(component->plugin);
    component->plugin = NULL;
}
