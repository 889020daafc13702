/* The owner of VMM memory: the runs that it has exposed to a peer, and its answers to that peer's requests. */
#include "gpu_vmm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct vmm_exposure {
    mcax_gpu_memory_t run; /* hashed by its id */
    size_t references;     /* one for each rkey that the peer may still use */
    UT_hash_handle hh;
};

/* The answer to one request. Its job has a copy of the run, since the exposure may end meanwhile. */
struct answer {
    mcax_ordered_job_t job;
    struct endpoint *endpoint;
    mcax_gpu_memory_t run;
    uint64_t offset;
    size_t wanted, count;
    mcax_gpu_export_t exports[VMM_WINDOW];
    struct vmm_result result;
};

void vmm_set_result(struct vmm_result *result, mcax_status_t status)
{
    result->status = status;
    (void)snprintf(result->error, sizeof result->error, "%s", status == MCAX_OK ? "" : mcax_last_error());
}

void vmm_close_exports(const mcax_gpu_export_t *exports, size_t count)
{
    for (size_t i = 0; i < count; i++)
        mcax_btl_close_private(exports[i].fd);
}

/* ---- Exposures ---- */

static struct vmm_exposure *find_exposure(const struct endpoint *endpoint, uint64_t id)
{
    struct vmm_exposure *exposure;
    HASH_FIND(hh, endpoint->vmm_exposures, &id, sizeof id, exposure);
    return exposure;
}

/* NULL when out of memory. */
static struct vmm_exposure *add_exposure(struct endpoint *endpoint, const mcax_gpu_memory_t *run)
{
    struct vmm_exposure *exposure = malloc(sizeof *exposure);
    if (!exposure)
        return NULL;
    *exposure = (struct vmm_exposure){.run = *run};
    HASH_ADD(hh, endpoint->vmm_exposures, run.id, sizeof run->id, exposure);
    if (exposure->hh.tbl)
        return exposure;
    free(exposure);
    return NULL;
}

mcax_status_t vmm_pack_rkey(struct endpoint *endpoint, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size,
                            void **exposure)
{
    const struct config *config = endpoint->module->config;
    const mcax_gpu_memory_t *run = memory->gpu;
    if (!config->use_cuda_ipc)
        return mcax_fail(MCAX_UNSUPPORTED, "btl_smcuda_use_cuda_ipc is false");
    if (run->unshareable)
        return mcax_fail(MCAX_UNSUPPORTED, "%s", run->unshareable);
    struct vmm_exposure *exposed = find_exposure(endpoint, run->id);
    if (!exposed && !(exposed = add_exposure(endpoint, run)))
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left to record which GPU memory a peer may map");
    exposed->references++;
    *exposure = exposed;

    const struct vmm_rkey packed = {(uintptr_t)memory->base,
                                    {(uintptr_t)run->base, run->size},
                                    run->id,
                                    run->device,
                                    config->use_cuda_ipc_same_gpu};
    *rkey_size = sizeof packed;
    memcpy(rkey, &packed, sizeof packed);
    return MCAX_OK;
}

void smcuda_unexpose(void *opaque, void *exposure)
{
    struct endpoint *endpoint = opaque;
    struct vmm_exposure *exposed = exposure;
    if (--exposed->references > 0)
        return;
    HASH_DEL(endpoint->vmm_exposures, exposed);
    free(exposed);
}

/* ---- Answers ---- */

/* The holder waits for this blob, so the connection fails without it. */
static void end_window(struct endpoint *endpoint, const char *error)
{
    struct vmm_window_end end = {.version = LAYOUT_VERSION, .type = BLOB_VMM_WINDOW_END};
    (void)snprintf(end.error, sizeof end.error, "%s", error);
    if (mcax_btl_send_blob(endpoint->peer, &end, sizeof end, -1) != MCAX_OK)
        mcax_btl_failed(endpoint->peer);
}

static const char withdrawn[] = "it has withdrawn the memory";

/* A child that inherited the driver's descriptor would keep the GPU memory from being freed. */
static mcax_status_t make_private(mcax_gpu_export_t *exported)
{
    const int inheritable = exported->fd;
    if (inheritable < 0)
        return MCAX_OK;
    exported->fd = mcax_btl_dup_private(inheritable);
    close(inheritable);
    return exported->fd >= 0
               ? MCAX_OK
               : mcax_fail(MCAX_NO_RESOURCE, "no file descriptor is left to export GPU memory; raise `ulimit -n`");
}

/* A mapping that reaches beyond the run has replaced the run's own, and holds memory that was never exposed. */
static mcax_status_t export_next(struct answer *answer)
{
    const struct gpu *gpu = &answer->endpoint->module->gpu;
    mcax_gpu_export_t *exported = &answer->exports[answer->count];
    mcax_status_t status =
        gpu->accelerator->export_mapping(gpu->module, answer->run.queue, answer->run.base + answer->offset, exported);
    if (status == MCAX_OK)
        status = make_private(exported);
    if (status != MCAX_OK)
        return status;
    if (exported->size > answer->run.size - answer->offset) {
        vmm_close_exports(exported, 1);
        return mcax_fail(MCAX_INVALID, "other GPU memory has been mapped at its addresses");
    }
    answer->offset += exported->size;
    answer->count++;
    return MCAX_OK;
}

static void export_window(mcax_ordered_job_t *job)
{
    struct answer *answer = container_of(job, struct answer, job);
    mcax_status_t status = MCAX_OK;
    while (status == MCAX_OK && answer->count < answer->wanted && answer->offset < answer->run.size)
        status = export_next(answer);
    vmm_set_result(&answer->result, status);
}

/* A window that is cut short, as for want of descriptors, is no failure unless it is empty. */
static void send_window(mcax_ordered_job_t *job)
{
    struct answer *answer = container_of(job, struct answer, job);
    struct endpoint *endpoint = answer->endpoint;
    const bool is_exposed = find_exposure(endpoint, answer->run.id) != NULL;
    for (size_t i = 0; is_exposed && i < answer->count; i++) {
        const mcax_gpu_export_t *exported = &answer->exports[i];
        const struct vmm_mapping blob = {LAYOUT_VERSION, BLOB_VMM_MAPPING,  exported->size,
                                         exported->id,   exported->fd >= 0, exported->handle};
        const mcax_status_t status = mcax_btl_send_blob(endpoint->peer, &blob, sizeof blob, exported->fd);
        if (status != MCAX_OK) {
            vmm_set_result(&answer->result, status);
            break;
        }
        mcax_count(&endpoint->module->counters[COUNT_VMM_EXPORTS], 1);
    }
    vmm_close_exports(answer->exports, answer->count);
    endpoint->is_answering_vmm = false;
    end_window(endpoint, is_exposed ? answer->result.error : withdrawn);
    free(answer);
}

bool vmm_on_request(struct endpoint *endpoint, const void *data, size_t size)
{
    struct vmm_request request;
    if (size != sizeof request || endpoint->is_answering_vmm)
        return false;
    memcpy(&request, data, sizeof request);
    const struct vmm_exposure *exposure = find_exposure(endpoint, request.id);
    if (request.count == 0 || request.count > VMM_WINDOW || (exposure && request.offset >= exposure->run.size))
        return false;
    struct answer *answer = exposure ? malloc(sizeof *answer) : NULL;
    if (!answer) {
        end_window(endpoint, exposure ? "it has no memory left" : withdrawn);
        return true;
    }
    *answer = (struct answer){.job = {.run = export_window, .finish = send_window},
                              .endpoint = endpoint,
                              .run = exposure->run,
                              .offset = request.offset,
                              .wanted = request.count};
    endpoint->is_answering_vmm = true;
    mcax_btl_offload_ordered(endpoint->peer, &answer->job);
    return true;
}
