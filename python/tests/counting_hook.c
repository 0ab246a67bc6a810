// Preloaded, it hooks cudaMalloc and cudaFree as torch_memory_saver does, and counts what it sees.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

size_t hooked_bytes, hooked_frees;

int cudaMalloc(void** pointer, size_t size) {
  hooked_bytes += size;
  return ((int (*)(void**, size_t))dlsym(RTLD_NEXT, "cudaMalloc"))(pointer, size);
}

int cudaFree(void* pointer) {
  hooked_frees += pointer != NULL;
  return ((int (*)(void*))dlsym(RTLD_NEXT, "cudaFree"))(pointer);
}
