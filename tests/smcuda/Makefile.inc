EXTRA_DIST += tests/smcuda/asan.supp

# Tests that load the built smcuda plugin and wrap its operations.
check_PROGRAMS += tests/smcuda/last_error tests/smcuda/late_decline tests/smcuda/recv_inline
TESTS += tests/smcuda/last_error tests/smcuda/late_decline tests/smcuda/recv_inline

tests_smcuda_last_error_SOURCES = tests/smcuda/last_error.c tests/smcuda/wrap.c tests/smcuda/wrap.h
tests_smcuda_last_error_CPPFLAGS = $(AM_CPPFLAGS) $(CHECK_CFLAGS)
tests_smcuda_last_error_LDFLAGS = -no-install
tests_smcuda_last_error_LDADD = libmcax.la $(CHECK_LIBS)

tests_smcuda_late_decline_SOURCES = tests/smcuda/late_decline.c tests/smcuda/wrap.c tests/smcuda/wrap.h
tests_smcuda_late_decline_CPPFLAGS = $(AM_CPPFLAGS) $(CHECK_CFLAGS)
tests_smcuda_late_decline_LDFLAGS = -no-install
tests_smcuda_late_decline_LDADD = libmcax.la $(CHECK_LIBS)

tests_smcuda_recv_inline_SOURCES = tests/smcuda/recv_inline.c tests/smcuda/wrap.c tests/smcuda/wrap.h
tests_smcuda_recv_inline_CPPFLAGS = $(AM_CPPFLAGS) $(CHECK_CFLAGS)
tests_smcuda_recv_inline_LDFLAGS = -no-install
tests_smcuda_recv_inline_LDADD = libmcax.la $(CHECK_LIBS)

check_PROGRAMS += tests/smcuda/retried_rts
TESTS += tests/smcuda/retried_rts
tests_smcuda_retried_rts_SOURCES = tests/smcuda/retried_rts.c tests/smcuda/wrap.c tests/smcuda/wrap.h
tests_smcuda_retried_rts_CPPFLAGS = $(AM_CPPFLAGS) $(CHECK_CFLAGS)
tests_smcuda_retried_rts_LDFLAGS = -no-install
tests_smcuda_retried_rts_LDADD = libmcax.la $(CHECK_LIBS)

check_PROGRAMS += tests/smcuda/vmm_blobs
TESTS += tests/smcuda/vmm_blobs
tests_smcuda_vmm_blobs_SOURCES = tests/smcuda/vmm_blobs.c tests/smcuda/wrap.c tests/smcuda/wrap.h
tests_smcuda_vmm_blobs_CPPFLAGS = $(AM_CPPFLAGS) $(CHECK_CFLAGS)
tests_smcuda_vmm_blobs_LDFLAGS = -no-install
tests_smcuda_vmm_blobs_LDADD = libmcax.la $(CHECK_LIBS)

# This one uses framework/verify's harness, and wraps the CMA system calls instead.
check_PROGRAMS += tests/smcuda/stalled_helper
TESTS += tests/smcuda/stalled_helper
tests_smcuda_stalled_helper_SOURCES = tests/smcuda/stalled_helper.c
tests_smcuda_stalled_helper_CFLAGS = $(cases_cflags)
tests_smcuda_stalled_helper_LDFLAGS = -no-install
tests_smcuda_stalled_helper_LDADD = $(runner_libs)
