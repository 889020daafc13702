# The cases that need RDMA verbs. They are not in TESTS, since they run only in the guest that `boot` starts.
EXTRA_DIST += tests/rdma/add_interface.c tests/rdma/boot tests/rdma/drain_once.c tests/rdma/fetch-kernel \
	tests/rdma/init tests/rdma/parts tests/rdma/start

check_PROGRAMS += tests/rdma/rdma
tests_rdma_rdma_SOURCES = tests/rdma/catalogue.c tests/rdma/verbs.c tests/rdma/verbs.h tests/cluster/ucx_shim.c
tests_rdma_rdma_CFLAGS = $(cases_cflags) $(built_cppflags)
tests_rdma_rdma_LDFLAGS = -no-install
tests_rdma_rdma_LDADD = $(network_libs)

tests_rdma_rdma_SOURCES += tests/rdma/adapter.c
tests_rdma_rdma_SOURCES += tests/rdma/packets.c
tests_rdma_rdma_SOURCES += tests/rdma/worker_eps.c

# registration.c watches two functions of libibverbs, by defining them.
EXTRA_DIST += tests/rdma/serve.sh
tests_rdma_rdma_SOURCES += tests/cluster/messages.c tests/rdma/registration.c
tests_rdma_rdma_CFLAGS += $(UCX_CPPFLAGS) -std=gnu11
tests_rdma_rdma_LDFLAGS += -Wl,--export-dynamic-symbol=ibv_reg_mr,--export-dynamic-symbol=ibv_reg_mr_iova2

# broken_verbs.c does the same.
tests_rdma_rdma_SOURCES += tests/cluster/ucx_settings.c tests/rdma/broken_verbs.c tests/rdma/broken_verbs.h tests/rdma/fabric.c
tests_rdma_rdma_LDFLAGS += -Wl,--export-dynamic-symbol=ibv_open_device,--export-dynamic-symbol=ibv_modify_qp \
	-Wl,--export-dynamic-symbol=ibv_get_async_event
