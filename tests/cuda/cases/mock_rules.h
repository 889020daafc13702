/* Helpers for the tests of the mock driver's own rules, which call it without mcax. */
#ifndef CASES_MOCK_RULES_H
#define CASES_MOCK_RULES_H

#include "gpu.h"

#define LAZY CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
/* Like CU, but expects CUDA_ERROR_<error>. */
#define FAILS(error, name, ...) EXPECT_EQUAL(CUDA_ERROR_##error, DRIVER(name)(__VA_ARGS__))
/*
 * Expects the statement to make the mock report `text`, and keeps that report from failing the case. If the statement
 * fails an expectation, its message is lost with the captured log.
 */
#define EXPECT_VIOLATION(text, statement)    \
    do {                                     \
        capture_log();                       \
        statement;                           \
        EXPECT(captured_log_contains(text)); \
    } while (0)

static inline CUdeviceptr allocate_filled(size_t size, unsigned char byte)
{
    CUdeviceptr pointer = 0;
    CU(cuMemAlloc, &pointer, size);
    CU(cuMemsetD8, pointer, byte, size);
    CU(cuStreamSynchronize, NULL);
    return pointer;
}

static inline unsigned char byte_at(CUdeviceptr pointer)
{
    unsigned char byte = 0;
    CU(cuMemcpyDtoH, &byte, pointer, 1);
    return byte;
}

static inline CUstream new_stream(void)
{
    CUstream stream = NULL;
    CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    return stream;
}

static inline CUevent record_event(CUstream stream)
{
    CUevent event = NULL;
    CU(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    CU(cuEventRecord, event, stream);
    return event;
}

#endif
