bin_PROGRAMS += framework/tools/mcax

framework_tools_mcax_SOURCES = \
	framework/tools/bench/bench.h \
	framework/tools/bench/buffer.c \
	framework/tools/bench/cases.c \
	framework/tools/bench/costs.c \
	framework/tools/bench/crowded.c \
	framework/tools/bench/fan_in.c \
	framework/tools/bench/helper.c \
	framework/tools/bench/layers.c \
	framework/tools/bench/main.c \
	framework/tools/bench/measure.c \
	framework/tools/bench/pair.c \
	framework/tools/bench/posted.c \
	framework/tools/bench/report.c \
	framework/tools/bench/scale.c \
	framework/tools/bench/signals.c \
	framework/tools/bench/strides.c \
	framework/tools/bench/turns.c \
	framework/tools/external.c \
	framework/tools/fetch/copy.c \
	framework/tools/fetch/copy_folder.c \
	framework/tools/fetch/fetch.h \
	framework/tools/fetch/main.c \
	framework/tools/fetch/output.c \
	framework/tools/fetch/progress.c \
	framework/tools/fetch/tree.c \
	framework/tools/file_protocol.h \
	framework/tools/info.c \
	framework/tools/listing.c \
	framework/tools/listing.h \
	framework/tools/main.c \
	framework/tools/serve/links.c \
	framework/tools/serve/main.c \
	framework/tools/serve/reader.c \
	framework/tools/serve/runs.c \
	framework/tools/serve/scan.c \
	framework/tools/serve/serve.h \
	framework/tools/serve/source.c \
	framework/tools/status/ask.c \
	framework/tools/status/main.c \
	framework/tools/status/status.h \
	framework/tools/tool.c \
	framework/tools/tool.h
framework_tools_mcax_LDADD = libmcax.la
