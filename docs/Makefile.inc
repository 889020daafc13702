# Makes and installs the manual and the man pages, with the programs in contrib/manual.
manual_tools = $(srcdir)/contrib/manual
manual_awk = $(AWK) -f $(manual_tools)/text.awk
public_headers = $(srcdir)/framework/include/mcax.h $(srcdir)/framework/include/mcax/*.h

.PHONY: install-manual uninstall-manual install-function-pages uninstall-function-pages

# ---- The manual, with the paths that it has once it is installed ----

noinst_DATA = manual/pages.stamp
manual/pages.stamp: $(srcdir)/README.md $(srcdir)/CHANGELOG.md $(srcdir)/docs/*.md $(manual_tools)/*.awk Makefile
	$(AM_V_GEN)rm -rf manual/docs && $(MKDIR_P) manual/docs && \
	for page in README.md CHANGELOG.md $$(cd $(srcdir) && echo docs/*.md); do \
		case $$page in docs/*) up=../ ;; *) up= ;; esac; \
		$(manual_awk) -v up=$$up -v headers='$(DOC_TO_INCLUDE)' -f $(manual_tools)/installed-page.awk \
			$(srcdir)/$$page >manual/$$page || exit; \
	done && touch $@

install-manual: manual/pages.stamp
	$(MKDIR_P) '$(DESTDIR)$(docdir)/docs'
	$(INSTALL_DATA) manual/*.md '$(DESTDIR)$(docdir)'
	$(INSTALL_DATA) manual/docs/*.md $(srcdir)/docs/*.svg '$(DESTDIR)$(docdir)/docs'

uninstall-manual:
	for page in README.md CHANGELOG.md $$(cd $(srcdir) && echo docs/*.md docs/*.svg); do \
		rm -f '$(DESTDIR)$(docdir)'/$$page; \
	done

# ---- A man page for each function, from the headers' comments. It needs only awk ----

noinst_DATA += manual/man3.stamp
manual/man3.stamp: $(public_headers) $(manual_tools)/*.awk Makefile
	$(AM_V_GEN)rm -rf manual/man3 && $(MKDIR_P) manual/man3 && \
	$(manual_awk) -v folder=manual/man3 -v source='$(PACKAGE_STRING)' -f $(manual_tools)/headers.awk \
		-f $(manual_tools)/function-pages.awk $(public_headers) && touch $@

install-function-pages: manual/man3.stamp
	$(MKDIR_P) '$(DESTDIR)$(mandir)/man3'
	$(INSTALL_DATA) manual/man3/*.3 '$(DESTDIR)$(mandir)/man3'

uninstall-function-pages: manual/man3.stamp
	for page in manual/man3/*.3; do rm -f '$(DESTDIR)$(mandir)/man3'/$${page##*/}; done

# ---- Three man pages from pages of the manual. `make dist` ships them, so that the tarball needs no lowdown ----

if WITH_MAN_PAGES
dist_man_MANS = mcax.1 libmcax.3 mcax-params.conf.5
MAINTAINERCLEANFILES = $(dist_man_MANS)
endif

man_page = AWK='$(AWK)' LOWDOWN='$(LOWDOWN)' $(SHELL) $(manual_tools)/man-page $@ '$(PACKAGE_STRING)'

mcax.1: docs/command.md $(manual_tools)/*
	$(AM_V_GEN)$(man_page) $(srcdir)/docs/command.md >$@.new && mv $@.new $@
libmcax.3: docs/api.md $(public_headers) $(manual_tools)/*
	$(AM_V_GEN)$(man_page) $(srcdir)/docs/api.md $(public_headers) >$@.new && mv $@.new $@
mcax-params.conf.5: docs/parameters.md $(manual_tools)/*
	$(AM_V_GEN)$(man_page) $(srcdir)/docs/parameters.md >$@.new && mv $@.new $@
