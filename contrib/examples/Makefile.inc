check_PROGRAMS += contrib/examples/halo contrib/examples/hash_table contrib/examples/kv_handover \
	contrib/examples/message contrib/examples/rpc_client contrib/examples/rpc_server
EXTRA_DIST += contrib/examples/Makefile contrib/examples/rpc.h

contrib_examples_halo_LDADD = libmcax.la
contrib_examples_hash_table_LDADD = libmcax.la
contrib_examples_kv_handover_LDADD = libmcax.la
contrib_examples_message_LDADD = libmcax.la
contrib_examples_rpc_client_LDADD = libmcax.la
contrib_examples_rpc_server_LDADD = libmcax.la

# The examples are installed as source beside the manual, with the scripts that need only an installation.
# contrib/manual/installed-page.awk knows these places too. This runs the shell function `act FILE FOLDER` for each.
for_each_example = each() { \
		folder='$(DESTDIR)$(docdir)'/$$1; shift; \
		for file; do test ! -f "$$file" || act "$$file" "$$folder" || exit; done; \
	}; \
	each examples $(srcdir)/contrib/examples/*.[ch] $(srcdir)/contrib/examples/Makefile \
		$(srcdir)/contrib/cluster-check $(srcdir)/contrib/mcax-params.conf $(srcdir)/contrib/plot-bandwidth; \
	each examples/btl-sockets $(srcdir)/contrib/btl-sockets/*.[ch] $(srcdir)/contrib/btl-sockets/Makefile; \
	each examples/nixl $(srcdir)/contrib/nixl/examples/*; \
	each examples/python $(srcdir)/contrib/python/examples/*

.PHONY: install-examples uninstall-examples
install-examples:
	act() { \
		$(MKDIR_P) "$$2" && if test -x "$$1"; then $(INSTALL_SCRIPT) "$$1" "$$2"; else $(INSTALL_DATA) "$$1" "$$2"; fi; \
	}; $(for_each_example)

uninstall-examples:
	act() { rm -f "$$2/$${1##*/}"; }; $(for_each_example)
