# The Python tests need NIXL's wheels, so the stage `nixl` of contrib/check runs them.
EXTRA_DIST += tests/nixl/agents.py tests/nixl/conftest.py tests/nixl/programs tests/nixl/test_faults.py \
	tests/nixl/test_gpu.py tests/nixl/test_launcher.py tests/nixl/test_metadata.py tests/nixl/test_notifications.py \
	tests/nixl/test_programs.py tests/nixl/test_progress_thread.py tests/nixl/test_transfers.py \
	tests/nixl/test_memory_hooks.py tests/nixl/threads.sh

if WITH_NIXL
check_PROGRAMS += tests/nixl/driver
TESTS += tests/nixl/threads.sh
tests_nixl_driver_SOURCES = tests/nixl/driver.cpp
tests_nixl_driver_CPPFLAGS = $(AM_CPPFLAGS) -I$(srcdir)/contrib
tests_nixl_driver_LDFLAGS = -no-install -Wl,--build-id
endif
