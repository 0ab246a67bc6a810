/* A driver of one context, whose calls do nothing but count themselves. See routes.rs. */
#include <stdint.h>

typedef uint64_t word;
enum { CONTEXT = 0x100, POOL = 0x200, MEMORY_POOLS_SUPPORTED = 115 };
word calls;
static word next = (word)1 << 40;

#define CALL(name, parameters, effect) int name parameters { calls++; effect; return 0; }
#define NOTHING(name) CALL(name, (void), )

NOTHING(cuInit) NOTHING(cuCtxSetCurrent) NOTHING(cuCtxPushCurrent_v2) NOTHING(cuCtxPopCurrent_v2) NOTHING(cuCtxSynchronize)
NOTHING(cuDevicePrimaryCtxRelease_v2) NOTHING(cuThreadExchangeStreamCaptureMode) NOTHING(cuMemFree_v2) NOTHING(cuMemFreeAsync)
NOTHING(cuStreamDestroy_v2) NOTHING(cuStreamWaitEvent) NOTHING(cuStreamSynchronize)
NOTHING(cuEventDestroy_v2) NOTHING(cuEventRecord) NOTHING(cuEventQuery)
CALL(cuDeviceGetCount, (int *count), *count = DEVICES)
CALL(cuDeviceGet, (int *device), *device = 0)
CALL(cuCtxGetDevice, (int *device), *device = 0)
CALL(cuDeviceGetAttribute, (int *value, int attribute), *value = attribute == MEMORY_POOLS_SUPPORTED)
CALL(cuDevicePrimaryCtxRetain, (word *context), *context = CONTEXT)
CALL(cuDevicePrimaryCtxGetState, (int device, int *flags, int *is_active), *is_active = 1)
CALL(cuCtxGetCurrent, (word *context), *context = CONTEXT)
CALL(cuStreamGetCtx, (word stream, word *context), *context = CONTEXT)
CALL(cuDeviceGetMemPool, (word *pool), *pool = POOL)
CALL(cuDeviceGetDefaultMemPool, (word *pool), *pool = POOL)
CALL(cuMemPoolGetAttribute, (word pool, int attribute, word *value), *value = UINT64_MAX)
CALL(cuMemGetInfo_v2, (word *free, word *total), *free = *total = (word)1 << 36)
CALL(cuMemAlloc_v2, (word *address), *address = next += 1 << 30)
CALL(cuMemAllocAsync, (word *address), *address = 1 << 30)
CALL(cuStreamCreate, (word *stream), *stream = next += 1 << 30)
CALL(cuEventCreate, (word *event), *event = 0x300)
CALL(cuStreamGetId, (word stream, word *id), *id = stream)
CALL(cuStreamIsCapturing, (word stream, int *status), *status = 0)
CALL(cuStreamGetCaptureInfo_v2, (word stream, int *status), *status = 0)
