check_PROGRAMS += contrib/examples/halo contrib/examples/hash_table contrib/examples/kv_handover \
	contrib/examples/message contrib/examples/rpc_client contrib/examples/rpc_server
EXTRA_DIST += contrib/examples/rpc.h

contrib_examples_halo_LDADD = libmcax.la
contrib_examples_hash_table_LDADD = libmcax.la
contrib_examples_kv_handover_LDADD = libmcax.la
contrib_examples_message_LDADD = libmcax.la
contrib_examples_rpc_client_LDADD = libmcax.la
contrib_examples_rpc_server_LDADD = libmcax.la
