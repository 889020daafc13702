check_PROGRAMS += contrib/examples/message contrib/examples/kv_handover contrib/examples/hash_table

contrib_examples_message_LDADD = libmcax.la
contrib_examples_kv_handover_LDADD = libmcax.la
contrib_examples_hash_table_LDADD = libmcax.la
