# Makes the man pages from three pages of the manual, with lowdown. `make dist` ships the results, so that a build from
# the tarball does not need lowdown.
if WITH_MAN_PAGES
dist_man_MANS = mcax.1 libmcax.3 mcax-params.conf.5
MAINTAINERCLEANFILES = $(dist_man_MANS)
endif

# Converts the Markdown file $page to the man page $@. The page's title is replaced by a NAME section that holds $name,
# and every other heading moves up one level. \043 and \x23 stand for the hash sign, which would start a comment here.
make_man_page = { printf '\043 NAME\n\n%s\n\n\043 DESCRIPTION\n' "$$name"; sed '1d; s/^\x23\x23/\x23/' "$$page"; } | \
	$(LOWDOWN) -s -Tman --out-no-smarty --nroff-nolinks -M title=$$(echo $@ | sed 's/\.[0-9]$$//') -M section=$$(echo $@ | sed 's/.*\.//') \
	-M source='$(PACKAGE_STRING)' -o $@

mcax.1: docs/command.md
	$(AM_V_GEN)name='mcax - move files, and inspect, measure and verify the library' page=$(srcdir)/docs/command.md; $(make_man_page)
libmcax.3: docs/api.md
	$(AM_V_GEN)name='libmcax - move host and GPU memory between processes' page=$(srcdir)/docs/api.md; $(make_man_page)
mcax-params.conf.5: docs/parameters.md
	$(AM_V_GEN)name='mcax-params.conf - the parameters of mcax' page=$(srcdir)/docs/parameters.md; $(make_man_page)
