/* Writes and checks the body of a hello. */
#include "core/peer/hello.h"

#include "mca/selection.h"

static size_t size_before_absences(const struct hello *hello)
{
    return offsetof(struct hello, btls) + hello->btl_count * sizeof *hello->btls;
}

static bool is_excluded(const mcax_t *mcax, const char *name)
{
    const char *text;
    struct selection selection;
    return mca_get_param(mcax->mca, "btl", &text) == MCAX_OK && selection_parse(text, &selection) == MCAX_OK &&
           !selection_allows(selection, name);
}

/* Returns their size. */
static size_t write_absences(char *out, const mcax_t *mcax)
{
    size_t count = 0;
    const mcax_component_info_t *info;
    for (size_t i = 0; count < MAX_ABSENCES && (info = mca_component_info(mcax->mca, i)) != NULL; i++) {
        if (!info->unused_because || strcmp(info->framework, "btl") != 0)
            continue;
        struct absence absence = {.is_excluded = is_excluded(mcax, info->name)};
        memcpy(absence.name, info->name, strnlen(info->name, sizeof absence.name));
        memcpy(absence.reason, info->unused_because, strnlen(info->unused_because, sizeof absence.reason));
        memcpy(out + count++ * sizeof absence, &absence, sizeof absence);
    }
    return count * sizeof(struct absence);
}

size_t hello_write(union hello_buffer *buffer, const struct peer *peer, const struct address *listener)
{
    const mcax_t *mcax = peer->mcax;
    struct hello *hello = &buffer->hello;
    *hello = (struct hello){.wire_version = WIRE_VERSION,
                            .from = mcax->address.context,
                            .to = peer->context,
                            .secret = {listener->secret[0], listener->secret[1]},
                            .eager_budget = mcax->config.eager_budget,
                            .peer_timeout = mcax->config.peer_timeout,
                            .pid = mcax->pid,
                            .rank = mcax->rank,
                            .kernel = mca_log(mcax->mca)->identity.kernel};
    memcpy(hello->host_name, mcax->host_name, sizeof hello->host_name);
    for (const struct btl *btl = peers_of(mcax)->btls; btl < peers_of(mcax)->btls + peers_of(mcax)->btl_count; btl++) {
        if (btl->is_left_out)
            continue;
        memcpy(hello->btls[hello->btl_count].name, btl->name, strnlen(btl->name, MAX_BTL_NAME));
        hello->btls[hello->btl_count++].priority = btl->priority;
    }
    const size_t size = size_before_absences(hello);
    return size + write_absences(buffer->bytes + size, mcax);
}

bool hello_is_valid(const mcax_t *mcax, const struct frame *frame, const struct address *listener)
{
    const struct hello *hello = frame->body;
    if (frame->size < offsetof(struct hello, btls) || hello->wire_version != WIRE_VERSION ||
        hello->btl_count > MAX_BTLS || frame->size < size_before_absences(hello))
        return false;
    const size_t rest = frame->size - size_before_absences(hello);
    return rest % sizeof(struct absence) == 0 && rest / sizeof(struct absence) <= MAX_ABSENCES &&
           hello->to == mcax->address.context && hello->from != hello->to &&
           ((hello->secret[0] ^ listener->secret[0]) | (hello->secret[1] ^ listener->secret[1])) == 0;
}

struct btl_offer hello_offer(const void *body, size_t size)
{
    const struct hello *hello = body;
    const size_t start = size_before_absences(hello);
    return (struct btl_offer){hello->btls, (const struct absence *)((const char *)body + start), hello->btl_count,
                              (size - start) / sizeof(struct absence)};
}
