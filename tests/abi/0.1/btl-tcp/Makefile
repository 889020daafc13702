# Builds against an installed mcax, which pkg-config must find. Then: MCAX_COMPONENT_PATH=. MCAX_BTL=tcp mcax verify
CFLAGS ?= -O2 -g -Wall -Wextra

mcax_btl_tcp.so: tcp.c
	$(CC) $(CPPFLAGS) $(CFLAGS) -shared -fPIC -fvisibility=hidden -Wl,-z,now -Wl,-z,defs -o $@ $< \
		$$(pkg-config --cflags --libs mcax)

.PHONY: clean
clean:
	rm -f mcax_btl_tcp.so
