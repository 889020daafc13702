libmcax_la_SOURCES += \
	framework/link/address.c framework/link/address.h \
	framework/link/advertise.c framework/link/advertise.h \
	framework/link/fork.c framework/link/fork.h \
	framework/link/interfaces.c framework/link/interfaces.h \
	framework/link/life.c framework/link/life.h \
	framework/link/link.c framework/link/link.h \
	framework/link/listener.c framework/link/listener.h \
	framework/link/locator.c framework/link/locator.h \
	framework/link/loop.c framework/link/loop.h \
	framework/link/mapping.c framework/link/mapping.h \
	framework/link/resolver.c framework/link/resolver.h \
	framework/link/secret.c framework/link/secret.h \
	framework/link/socket.c framework/link/socket.h \
	framework/link/tcp.c framework/link/tcp.h
