/* The tables of open_mpi.h. They hold only advice: no value is read from here. */
#include "mca/open_mpi.h"

#include <fnmatch.h>
#include <string.h>

#define INTERFACES "link_interfaces chooses the interfaces of the control link, and UCX_NET_DEVICES those of ucx"
#define PORTS "link_port confines the control link's port, and UCX_TCP_PORT_RANGE those of ucx"
#define WITHOUT_TCP "the btl tcp is not in use; "

/* The first pattern that matches counts. A name that a selected component has claimed never gets here. */
static const struct {
    const char *pattern, *advice;
} settings[] = {
    {"btl_tcp_if_@(include|exclude)", WITHOUT_TCP INTERFACES},
    {"btl_tcp_port_@(min|range)_v4", WITHOUT_TCP PORTS},
    {"btl_tcp_@(eager_limit|max_send_size)",
     WITHOUT_TCP "btl_ucx_eager_limit and btl_ucx_piece_size are the same for ucx"},
    {"btl_tcp_links", WITHOUT_TCP "see the parameter btl"},
    {"btl_tcp_port_@(min|range)_v6", "btl_tcp_port_min_v4 and btl_tcp_port_range_v4 hold for IPv6 too, and link_port "
                                     "confines the control link's port"},
    {"btl_tcp_@(disable_family|if_seq)",
     "name the interfaces or subnets to use in link_interfaces, or for the data alone in btl_tcp_if_include"},
    {"btl_tcp_progress_thread", "mcax always has a progress thread, and btl_tcp_threads adds threads for bulk data"},
    {"btl_tcp_@(sndbuf|rcvbuf)", "the kernel sizes the buffers; see the sysctls net.ipv4.tcp_wmem and tcp_rmem"},
    {"btl_tcp_@(exclusivity|latency|bandwidth)", "btl_tcp_priority ranks tcp among the btls"},
    {"btl_tcp_rndv_eager_limit", "set btl_tcp_eager_limit"},
    {"btl_tcp_@(recv|handshake)_timeout", "set connect_timeout"},
    {"btl_tcp_@(free_list_*|endpoint_cache|use_nagle|not_use_nodelay|warn_all_unfound_interfaces|?(atomic_)flags|"
     "*rdma_pipeline_*|@(put|get)_@(limit|alignment)|cuda_*|accelerator_*)",
     "mcax has nothing like it; `mcax info --all --param btl tcp` lists what it has"},

    {"btl_@(vader|sm)_single_copy_mechanism", "set btl_smcuda_use_cma, to false for `none`"},
    {"smsc", "set btl_smcuda_use_cma, to false for `^cma`"},
    {"btl_@(vader|sm)_eager_limit", "set btl_smcuda_eager_limit"},
    {"btl_@(vader|sm|smcuda)_max_send_size", "set btl_smcuda_piece_size"},
    {"btl_@(vader|sm)_backing_directory",
     "smcuda's memory is in no folder, and link_socket_dir names one for containers that share only a volume"},
    {"btl_@(vader|sm)_*",
     "the btl for shared memory is smcuda; `mcax info --all --param btl smcuda` lists what it has"},

    {"@(btl_openib_?(ipaddr_|if_)@(include|exclude)|@(pml|opal_common)_ucx_devices)",
     "ucx drives RDMA hardware here, and UCX_NET_DEVICES chooses its devices"},
    {"@(oob_tcp|ptl_tcp|prte)_if_@(include|exclude)", "set link_interfaces"},
    {"oob_tcp_*port*", "set link_port, which takes a range"},
    {"@(pml|mtl|osc)", "btl alone chooses the transports, as in btl=ucx or btl=^ucx"},
    {"ompi_mca_*", "mcax reads nothing of Open MPI's own; write MCAX_ in place of OMPI_MCA_"},
    {"@(coll|fbtl|fcoll|fs|hwloc|io|mpool|mtl|odls|oob|osc|plm|pmix|pml|ras|rmaps|sharedfp|spml|topo)?(_*)",
     "it is Open MPI's, and mcax has nothing like it"},
    {"@(mpi|ompi|opal|orte|oshmem|prte)_*", "it is Open MPI's, and mcax has nothing like it"},
};

const char *open_mpi_advice(const char *name)
{
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        if (fnmatch(settings[i].pattern, name, FNM_EXTMATCH) == 0)
            return settings[i].advice;
    return NULL;
}

bool open_mpi_has_btl_of(const char *name)
{
    return fnmatch("btl_@(tcp|vader|sm|openib)_*", name, FNM_EXTMATCH) == 0;
}

bool open_mpi_has_param(const char *name)
{
    return fnmatch("@(accelerator|btl|rcache|rcache_rgpusm_empty_cache|"
                   "btl_smcuda_@(eager_limit|use_cuda_ipc?(_same_gpu))|"
                   "btl_tcp_@(links|if_include|if_exclude|port_min_v4|port_range_v4|eager_limit|max_send_size))",
                   name, FNM_EXTMATCH) == 0;
}

bool open_mpi_has_component(const char *framework, struct slice name)
{
    static const char *const components[][2] = {
        {"accelerator", "cuda,null,rocm,ze"},
        {"btl", "gm,mx,ofi,ofud,openib,portals,portals4,scif,sctp,self,sm,smcuda,tcp,udapl,ugni,uct,usnic,vader"},
        {"rcache", "gpusm,grdma,rgpusm,udreg,vma"},
    };
    for (size_t i = 0; i < sizeof components / sizeof *components; i++)
        if (strcmp(framework, components[i][0]) == 0)
            return text_list_find(components[i][1], name) >= 0;
    return false;
}

const struct counterpart *open_mpi_counterpart(const char *framework, struct slice name)
{
    static const struct counterpart counterparts[] = {
        {"btl", "vader", "smcuda", true}, {"btl", "sm", "smcuda", true}, {"btl", "openib", "ucx", false},
        {"btl", "uct", "ucx", false},     {"btl", "ofi", "ucx", false},
    };
    for (size_t i = 0; i < sizeof counterparts / sizeof *counterparts; i++)
        if (strcmp(framework, counterparts[i].framework) == 0 && slice_is(name, counterparts[i].theirs))
            return &counterparts[i];
    return NULL;
}
