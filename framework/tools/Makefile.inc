bin_PROGRAMS += framework/tools/mcax

framework_tools_mcax_SOURCES = \
	framework/tools/bench.c \
	framework/tools/bench.h \
	framework/tools/bench_buffer.c \
	framework/tools/bench_cases.c \
	framework/tools/bench_costs.c \
	framework/tools/bench_measure.c \
	framework/tools/bench_pair.c \
	framework/tools/bench_report.c \
	framework/tools/bench_scale.c \
	framework/tools/external.c \
	framework/tools/fetch.c \
	framework/tools/fetch.h \
	framework/tools/fetch_copy.c \
	framework/tools/fetch_output.c \
	framework/tools/fetch_progress.c \
	framework/tools/info.c \
	framework/tools/main.c \
	framework/tools/serve.c \
	framework/tools/serve.h \
	framework/tools/serve_reader.c \
	framework/tools/serve_source.c \
	framework/tools/tool.c \
	framework/tools/tool.h \
	framework/tools/transfer.h
framework_tools_mcax_LDADD = libmcax.la
