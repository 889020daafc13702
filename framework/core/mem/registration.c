/* Making and destroying registrations, in jobs. */
#include "core/mem/registration.h"

#include "core/peer/btl_glue.h"
#include "core/progress/job.h"

#include <stdlib.h>

static struct registrations *registrations_of(const mcax_t *mcax)
{
    return &mem_of(mcax)->registrations;
}

/* ---- Domains ---- */

struct domain *domain_find(const struct peer *peer)
{
    struct domain *domain = registrations_of(peer->mcax)->domains;
    while (domain && domain->btl != peer->transport.connection.domain)
        domain = domain->next;
    return domain;
}

static struct domain *find_or_add_domain(const struct peer *peer)
{
    struct domain *domain = domain_find(peer);
    if (domain || !(domain = malloc(sizeof *domain)))
        return domain;
    *domain =
        (struct domain){.mcax = peer->mcax, .ops = peer->transport.btl->ops, .btl = peer->transport.connection.domain};
    LL_PREPEND(registrations_of(peer->mcax)->domains, domain);
    return domain;
}

/* ---- Destroying ---- */

static void free_registration(struct registration *registration)
{
    struct domain *domain = registration->domain;
    struct registration_owner *owner = registration->owner;
    mcax_t *mcax = domain->mcax;
    free(registration->error);
    free(registration);
    if (--domain->btl->registrations == 0) {
        LL_DELETE(registrations_of(mcax)->domains, domain);
        free(domain);
    }
    if (owner && --owner->registrations == 0)
        owner->on_released(mcax, owner);
}

static void count_registration(const struct registration *registration, int change)
{
    mcax_t *mcax = registration->domain->mcax;
    context_count(mcax, COUNT_REGISTRATIONS, change);
    context_count(mcax, COUNT_REGISTERED_BYTES, change * (int64_t)registration->view.size);
}

static void run_deregistration(mcax_job_t *job)
{
    for (const struct registration *each = container_of(job, struct registration, job); each; each = each->next_in_job)
        each->domain->ops->deregister_memory(each->domain->btl, each->view.handle);
}

static void finish_deregistration(mcax_job_t *job)
{
    for (struct registration *each = container_of(job, struct registration, job), *next; each; each = next) {
        next = each->next_in_job;
        count_registration(each, -1);
        free_registration(each);
    }
}

/* One job takes all that have lost their last reference since the lock was taken. With no thread, this one does it. */
static bool start_deregistration(struct deferred *deferred)
{
    struct registrations *all = container_of(deferred, struct registrations, deregistration);
    struct registration *first = all->unused;
    all->unused = NULL;
    first->job = (mcax_job_t){.run = run_deregistration, .finish = finish_deregistration};
    if (job_submit(first->domain->mcax, &first->job) != MCAX_OK) {
        run_deregistration(&first->job);
        finish_deregistration(&first->job);
    }
    return true;
}

static void dispose_of(struct registration *registration)
{
    mcax_t *mcax = registration->domain->mcax;
    struct registrations *all = registrations_of(mcax);
    if (registration->state == REGISTRATION_PENDING) {
        registration->is_unwanted = true; /* finish_registration calls this again */
    } else if (registration->state == REGISTRATION_FAILED) {
        free_registration(registration);
    } else {
        LL_PREPEND2(all->unused, registration, next_in_job);
        all->deregistration.run = start_deregistration;
        progress_schedule(mcax, &all->deregistration);
    }
}

void registration_release(struct registration *registration)
{
    if (registration && --registration->references == 0)
        dispose_of(registration);
}

/* ---- Making ---- */

struct registration *registration_create(struct peer *peer, const mcax_btl_memory_t *memory)
{
    struct registration *registration = malloc(sizeof *registration);
    struct domain *domain = registration ? find_or_add_domain(peer) : NULL;
    if (!domain) {
        free(registration);
        return NULL;
    }
    *registration = (struct registration){.view = {.base = memory->base, .size = memory->size},
                                          .is_only_read = memory->is_only_read,
                                          .references = 1,
                                          .domain = domain};
    if (memory->gpu)
        registration->gpu = *memory->gpu;
    domain->btl->registrations++;
    LL_PREPEND2(registrations_of(peer->mcax)->fresh, registration, next_in_job);
    return registration;
}

static void record_result(struct registration *registration, mcax_status_t status)
{
    registration->status = status;
    if (status != MCAX_OK)
        registration->error = strdup(mcax_last_error());
}

static void run_registration(mcax_job_t *job)
{
    for (struct registration *each = container_of(job, struct registration, job); each; each = each->next_in_job) {
        const mcax_btl_memory_t memory = {.base = each->view.base,
                                          .size = each->view.size,
                                          .gpu = each->gpu.queue ? &each->gpu : NULL,
                                          .is_only_read = each->is_only_read};
        if (each->is_unwanted)
            each->status = MCAX_CANCELLED;
        else
            record_result(each, each->domain->ops->register_memory(each->domain->btl, &memory, &each->view.handle));
    }
}

/* A context warns once for each of three sorts of cause. Later failures are information. */
static void log_failure(const struct registration *registration)
{
    mcax_t *mcax = registration->domain->mcax;
    struct registrations *all = registrations_of(mcax);
    bool *has_warned = registration->gpu.queue                    ? &all->has_warned_of_gpu
                       : registration->status == MCAX_NO_RESOURCE ? &all->has_warned_of_shortage
                                                                  : &all->has_warned_of_kind;
    const bool is_expected = has_warned == &all->has_warned_of_kind && !mcax->config.warn_unpinnable;
    mcax_log(mcax->instance, *has_warned || is_expected ? MCAX_LOG_INFO : MCAX_LOG_WARNING,
             "%zu bytes at %p are copied, and not moved by RDMA: %s", registration->view.size, registration->view.base,
             registration_error(registration));
    *has_warned = true;
}

static void end_pending(struct registration *registration)
{
    struct domain *domain = registration->domain;
    if (registration->source)
        domain->pending_bytes -= registration->view.size;
    if (registration->status != MCAX_OK) {
        registration->state = REGISTRATION_FAILED;
        registration->failed_at = clock_now();
        if (registration->references > 0) /* otherwise the memory may well have been unmapped */
            log_failure(registration);
        return;
    }
    registration->state = REGISTRATION_READY;
    count_registration(registration, 1);
    context_count(domain->mcax, COUNT_REGISTRATIONS_MADE, 1);
    if (registration->source && registration->owner) {
        const uintptr_t start = (uintptr_t)registration->view.base;
        registration->node = (struct range_node){.start = start, .end = start + registration->view.size};
        range_tree_insert(&domain->ready[registration->audience], &registration->node);
    }
}

static void finish_registration(mcax_job_t *job)
{
    for (struct registration *each = container_of(job, struct registration, job), *next; each; each = next) {
        next = each->next_in_job;
        end_pending(each);
        while (each->waiting)
            op_defer(each->waiting, each->waiting->resume);
        if (each->references == 0)
            dispose_of(each);
    }
}

void registrations_start(mcax_t *mcax)
{
    struct registration *first = registrations_of(mcax)->fresh;
    if (!first)
        return;
    registrations_of(mcax)->fresh = NULL;
    first->job = (mcax_job_t){.run = run_registration, .finish = finish_registration};
    const mcax_status_t status = job_submit(mcax, &first->job);
    if (status == MCAX_OK)
        return;
    for (struct registration *each = first; each; each = each->next_in_job)
        record_result(each, status);
    finish_registration(&first->job);
}

/* ---- Using ---- */

const char *registration_error(const struct registration *registration)
{
    return registration && registration->error ? registration->error : "no memory is left to record a registration";
}

bool registration_pack_rkey(struct peer *peer, const struct registration *registration, mcax_btl_memory_t memory,
                            void *rkey, size_t *rkey_size, void **exposure, struct reason *why_not)
{
    if (registration_is_ready(registration)) {
        memory.registration = &registration->view;
    } else if (peer_needs_registrations(peer) && btl_may_expose(peer, memory.size, memory.gpu != NULL)) {
        *rkey_size = 0;
        *exposure = NULL;
        reason_set(why_not, "%s", registration_error(registration));
        return false;
    }
    return btl_pack_rkey(peer, &memory, rkey, rkey_size, exposure, why_not);
}
