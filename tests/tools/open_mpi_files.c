/* Tests that a line which users of Open MPI write takes effect, or else is named with what to write instead. */
#include "shell.h"

#include <stdlib.h>

#define INFO "printf '%s\\n' \"$LINE\" > f.conf; mcax info --all --parsable --mca param_files f.conf $MCA"

static const struct {
    const char *line, *options;
    int status;
    const char *out, *err;
} lines[] = {
    {"-mca btl smcuda", "", 0, "btl:value:smcuda", ""},
    {"btl = self,vader", "", 0, "btl:value:self,smcuda", "f.conf:1), names Open MPI's vader"},
    {"btl = SM, self", "", 0, "smcuda:selected:true", "write smcuda"},
    {"btl = ^vader,openib", "", 0, "smcuda:selected:true", "leaves out nothing here; write smcuda"},
    {"btl = ^vader,smcuda,openib", "", 0, "smcuda:selected:false", ""},
    {"btl = self,openib", "", 1, "", "ucx does its job"},
    {"btl_vader_single_copy_mechanism=none", "", 0, "", "f.conf:1), has no effect: set btl_smcuda_use_cma"},
    {"btl_sm_eager_limit = 8192", "", 0, "", "btl_smcuda_eager_limit"},
    {"btl_vader_fbox_size = 8192", "", 0, "", "--param btl smcuda"},
    {"btl_smcuda_eager_limit=32768", "", 0, "btl_smcuda_eager_limit:value:32768", ""},
    {"btl_smcuda_max_send_size = 131072", "", 0, "", "btl_smcuda_piece_size"},
    {"btl_tcp_if_include = lo", "--mca btl smcuda", 0, "", "not in use; link_interfaces"},
    {"btl_tcp_if_exclude = docker0", "--mca btl ^tcp", 0, "", "not in use; link_interfaces"},
    {"btl_tcp_port_min_v4 = 52000", "--mca btl ^tcp", 0, "", "not in use; link_port"},
    {"btl_tcp_port_range_v6 = 50", "", 0, "", "btl_tcp_port_range_v4"},
    {"btl_tcp_sndbuf = 0", "", 0, "", "net.ipv4.tcp_wmem"},
    {"btl_tcp_rdma_pipeline_frag_size = 1", "", 0, "", "nothing like it"},
    {"btl_openib_if_include = mlx5_0:1", "", 0, "", "UCX_NET_DEVICES"},
    {"oob_tcp_if_include = eth0", "", 0, "", "set link_interfaces"},
    {"oob_tcp_dynamic_ipv4_ports = 5000-5100", "", 0, "", "set link_port"},
    {"pml = ucx", "", 0, "", "btl=ucx"},
    {"export OMPI_MCA_btl=^openib", "", 0, "", "MCAX_ in place of OMPI_MCA_"},
    {"mca_base_env_list=A=1;B=2;C", "", 0, "", "mca_base_env_list, from file"},
    {"-x PATH -mca btl_smcuda_eager_limit 8k -x MCAX_BTL=smcuda", "", 0, "btl:value:smcuda", ""},
    {"-mca coll_hcoll_enable 0 -x UCX_RNDV_THRESH=8k", "", 0, "", "it is Open MPI's"},
    {"-x UCX_RNDV_THRESH=8k", "", 0, "", "-x UCX_RNDV_THRESH, from file (f.conf:1), has no effect"},
    {"btl = ^smcdua", "", 0, "smcuda:selected:true", "the nearest is smcuda"},
    {"// site defaults", "", 1, "", "f.conf:1"},
    {"btl_usnic_mtu = 9000", "", 0, "", ""},
    {"btl_usnic_mtu = 9000", "--mca verbose 1", 0, "", "f.conf:1), is for a component that is not in use"},

    /* Release 0.1 took these from its caller too. */
    {"", "--mca btl_vader_single_copy_mechanism none", 0, "", "btl_smcuda_use_cma"},
    {"", "--mca btl_tcp_use_nagle 0", 0, "", "nothing like it"},
    {"", "--mca pml ucx", 1, "", "btl=ucx"},
#ifdef WITH_TCP
    {"btl = self,vader,tcp", "", 0, "btl:value:self,smcuda,tcp", "write smcuda"},
    {"btl_tcp_if_include = lo", "", 0, "btl_tcp_if_include:value:lo", ""},
    {"-mca link_port 52000-52099 -mca link_advertise a:b:", "", 1, "", "link_advertise was set by file (f.conf:1)"},
    {"-mca link_port 52000-52099", "--mca link_interfaces no_such", 1, "", "link_interfaces was set by settings"},
    {"-mca btl_tcp_if_include lo -x PATH", "", 0, "btl_tcp_if_include:value:lo", ""},
    {"btl_tcp_port_min_v4 = 52000", "", 0, "btl_tcp_port_min_v4:value:52000", ""},
    {"btl_tcp_port_range_v4 = 50", "", 0, "btl_tcp_port_range_v4:value:50", ""},
    {"btl_tcp_if_inculde = lo", "", 0, "", "the nearest is btl_tcp_if_include"},
#endif
};

START_TEST(a_line_takes_effect_or_is_named)
{
    setenv("LINE", lines[_i].line, 1);
    setenv("MCA", lines[_i].options, 1);
    setenv("WANTED", lines[_i].out, 1);
    const struct job *job = expect(INFO " > out || exit; grep -F -e \"$WANTED\" -q out || [[ ! $WANTED ]] || exit 9",
                                   lines[_i].status, lines[_i].err);
    if (!*lines[_i].err)
        ck_assert_str_eq(job->err, "");
}
END_TEST

void add_open_mpi_file_tests(Suite *suite)
{
    tcase_add_loop_test(add_case(suite, "open_mpi_files"), a_line_takes_effect_or_is_named, 0,
                        sizeof lines / sizeof *lines);
}
