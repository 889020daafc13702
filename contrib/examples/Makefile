# Builds the examples against an installed mcax, which pkg-config must find. The programs go into the current folder,
# so run `make` in a copy of this one, or `make -f PATH/TO/THIS/Makefile` anywhere. It needs GNU make.
VPATH := $(dir $(lastword $(MAKEFILE_LIST)))
programs := $(basename $(notdir $(wildcard $(VPATH)*.c)))

CFLAGS ?= -O2 -g -Wall -Wextra
mcax_flags := $(shell pkg-config --cflags --libs mcax) -Wl,-rpath,$(shell pkg-config --variable=libdir mcax)

.PHONY: all clean
all: $(programs)

$(programs): %: %.c rpc.h
	$(CC) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -pthread -o $@ $< $(mcax_flags)

clean:
	rm -f $(programs)
