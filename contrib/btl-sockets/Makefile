# Builds the example btl against an installed mcax, which pkg-config must find. To test the result, run:
#   MCAX_COMPONENT_PATH=. MCAX_BTL=sockets mcax verify
CFLAGS ?= -O2 -g -Wall -Wextra

mcax_btl_sockets.so: sockets.c
	$(CC) $(CPPFLAGS) $(CFLAGS) -shared -fPIC -fvisibility=hidden -Wl,-z,now -Wl,-z,defs -o $@ $< \
		$$(pkg-config --cflags --libs mcax)

.PHONY: clean
clean:
	rm -f mcax_btl_sockets.so
