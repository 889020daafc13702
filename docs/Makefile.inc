# The man pages are pages of the manual. A tarball holds them ready made.
if WITH_MAN_PAGES
dist_man_MANS = mcax.1 libmcax.3 mcax-params.conf.5
MAINTAINERCLEANFILES = $(dist_man_MANS)
endif

# $name is the line under NAME, which replaces the page's title.
make_man_page = { printf '\043 NAME\n\n%s\n\n\043 DESCRIPTION\n' "$$name"; sed '1d; s/^\x23\x23/\x23/' "$$page"; } | \
	$(LOWDOWN) -s -Tman --out-no-smarty --nroff-nolinks -M title=$$(echo $@ | sed 's/\.[0-9]$$//') -M section=$$(echo $@ | sed 's/.*\.//') \
	-M source='$(PACKAGE_STRING)' -o $@

mcax.1: docs/command.md
	$(AM_V_GEN)name='mcax - move files, and inspect, measure and verify the library' page=$(srcdir)/docs/command.md; $(make_man_page)
libmcax.3: docs/api.md
	$(AM_V_GEN)name='libmcax - move host and GPU memory between processes' page=$(srcdir)/docs/api.md; $(make_man_page)
mcax-params.conf.5: docs/parameters.md
	$(AM_V_GEN)name='mcax-params.conf - the parameters of mcax' page=$(srcdir)/docs/parameters.md; $(make_man_page)
