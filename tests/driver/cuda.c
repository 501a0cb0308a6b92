// The stand-in for libcuda. A context or a stream is its device's row in DEVICES.
#include <inttypes.h>
#include <pthread.h>
#include <string.h>

#include "gpu/cuda_api.h"
#include "state.h"

enum { PORTABLE_CLUSTER = 8, LARGE_CLUSTER = 16 };
enum { DEFAULT_SHARED = 48 << 10, MAX_KERNELS = 1 << 13, MAX_DEPTH = 8 };

typedef struct device_model {
  int major, minor, processors, most_shared;
} device_model;

static device_model DEVICES[CUDA_DEVICES] = {[SM_90] = {9, 0, 132, 227 << 10},
                                             [SM_80] = {8, 0, 108, 163 << 10},
                                             [SM_120] = {12, 0, 170, 99 << 10}};

typedef struct kernel {
  const void *library;
  const char *name;
  int reserved[CUDA_DEVICES];
  bool has_large_clusters;
} kernel;

static _Thread_local device_model *contexts[MAX_DEPTH];

#define MAY_FAIL(kind) \
  if (injected(kind)) return OUT_OF_MEMORY

int cuInit(unsigned flags) { return flags ? refuse("flags") : injected("init"); }

int cuGetErrorString(int error, const char **text) {
  *text = error_text(error);
  return 0;
}

int cuDeviceGet(int *device, int ordinal) {
  MAY_FAIL("query");
  *device = ordinal;
  return ordinal >= 0 && ordinal < CUDA_DEVICES ? 0 : INVALID_DEVICE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  MAY_FAIL("query");
  switch (attribute) {
    case CUDA_DEVICE_MAJOR:
      return *value = DEVICES[device].major, 0;
    case CUDA_DEVICE_MINOR:
      return *value = DEVICES[device].minor, 0;
    case CUDA_DEVICE_PROCESSORS:
      return *value = DEVICES[device].processors, 0;
    default:
      return refuse("the stand-in does not know that attribute");
  }
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
  MAY_FAIL("select");
  take_resource();
  *context = &DEVICES[device];
  return 0;
}

void *stand_in_cuda_stream(int device) { return &DEVICES[device]; }

int cuStreamGetCtx(void *stream, void **context) {
  MAY_FAIL("query");
  *context = stream;
  return 0;
}

int cuCtxPushCurrent_v2(void *context) {
  MAY_FAIL("select");
  if (!context || selected()->cuda_depth == MAX_DEPTH) return refuse("no context, or too many");
  contexts[selected()->cuda_depth++] = context;
  return 0;
}

int cuCtxPopCurrent_v2(void **context) {
  if (selected()->cuda_depth == 0) return refuse("no context is current");
  *context = contexts[--selected()->cuda_depth];
  return 0;
}

static int current_device(void) {
  return selected()->cuda_depth ? (int)(contexts[selected()->cuda_depth - 1] - DEVICES) : -1;
}

int cuCtxGetDevice(int *device) {
  MAY_FAIL("query");
  *device = current_device();
  return *device < 0 ? refuse("no context is current") : 0;
}

// A failed load leaves rubbish in its result, as a driver may.
int cuLibraryLoadData(void **library, const void *code, void *jit_options, void **jit_values,
                      unsigned jit_count, void *options, void **values, unsigned count) {
  (void)jit_options, (void)jit_values, (void)jit_count, (void)options, (void)values, (void)count;
  *library = DEVICES;
  MAY_FAIL("load");
  take_resource();
  *library = (void *)code;
  return 0;
}

int cuLibraryGetKernel(void **found, void *library, const char *name) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static kernel kernels[MAX_KERNELS];
  MAY_FAIL("find");
  if (library == DEVICES) return refuse("that library failed to load");
  (void)pthread_mutex_lock(&lock);
  kernel *row = kernels, *last = kernels + MAX_KERNELS - 1;
  while (row < last && row->name && (row->library != library || strcmp(row->name, name) != 0))
    ++row;
  if (!row->name) *row = (kernel){.library = library, .name = name};
  (void)pthread_mutex_unlock(&lock);
  *found = row;
  return row == last ? refuse("the stand-in has too many kernels") : 0;
}

int cuKernelSetAttribute(int attribute, int value, kernel *of, int device) {
  MAY_FAIL("reserve");
  if (attribute == CUDA_FUNCTION_LARGE_CLUSTERS) {
    __atomic_store_n(&of->has_large_clusters, value, __ATOMIC_RELAXED);
    return 0;
  }
  if (attribute != CUDA_FUNCTION_MAX_DYNAMIC_SHARED || value > DEVICES[device].most_shared) {
    return refuse("more shared memory than the device has");
  }
  __atomic_store_n(&of->reserved[device], value, __ATOMIC_RELAXED);
  return 0;
}

int cuKernelGetFunction(kernel **function, kernel *of) {
  *function = of;
  return injected("find");
}

static const ja_cuda_launch_attribute *find_attribute(const ja_cuda_launch *config, int id) {
  for (unsigned i = 0; i < config->attribute_count; ++i) {
    if (config->attributes[i].id == id) return &config->attributes[i];
  }
  return NULL;
}

// The blocks in a cluster, or 0 if the device cannot form the launch's clusters.
static unsigned cluster_size(const ja_cuda_launch *config, const kernel *of) {
  const ja_cuda_launch_attribute *size = find_attribute(config, CUDA_LAUNCH_CLUSTER_DIMENSION);
  if (!size) return 1;
  const unsigned blocks = size->value.blocks[0];
  const bool large = __atomic_load_n(&of->has_large_clusters, __ATOMIC_RELAXED);
  const bool allowed = blocks >= 1 && blocks <= (large ? LARGE_CLUSTER : PORTABLE_CLUSTER);
  return allowed && current_device() == SM_90 && config->grid[0] % blocks == 0 ? blocks : 0;
}

int cuOccupancyMaxActiveClusters(int *count, const kernel *of, const ja_cuda_launch *config) {
  MAY_FAIL("query");
  const unsigned blocks = cluster_size(config, of);
  if (blocks == 0) return refuse("no such clusters");
  *count = DEVICES[SM_90].processors / (int)blocks;
  return 0;
}

int cuLaunchKernelEx(const ja_cuda_launch *config, kernel *of, void **params, void **extra) {
  if (current_device() < 0) return refuse("no context is current");
  if (!params || extra) return refuse("no parameters");
  if (cluster_size(config, of) == 0) return refuse("no such clusters");
  const int reserved = __atomic_load_n(&of->reserved[current_device()], __ATOMIC_RELAXED);
  return accept_launch((launch){of->name, config->grid[0], config->block[0], config->shared_bytes,
                                reserved ? (unsigned)reserved : DEFAULT_SHARED,
                                find_attribute(config, CUDA_LAUNCH_PROGRAMMATIC_SERIALIZATION)});
}

int cuTensorMapEncodeTiled(void *map, int dtype, uint32_t rank, void *data, const uint64_t *shape,
                           const uint64_t *byte_strides, const uint32_t *box,
                           const uint32_t *element_strides, int interleave, int swizzle,
                           int l2_promotion, int fill) {
  (void)element_strides, (void)interleave, (void)fill;
  MAY_FAIL("describe");
  if ((uintptr_t)map % 64 != 0) return refuse("the map is not aligned to 64 bytes");
  if ((uintptr_t)data % 16 != 0) return refuse("the tensor is not aligned to 16 bytes");
  if (rank < 1 || rank > 5) return refuse("the rank is not from 1 to 5");
  if (dtype == CUDA_MAP_UINT16 && swizzle == CUDA_MAP_SWIZZLE_128B &&
      (box[0] % 8 != 0 || box[0] > 64)) {
    return refuse("a box's rows are no multiple of 16 bytes up to 128");
  }
  trace("map, promotion %d:", l2_promotion);
  for (uint32_t axis = 0; axis < rank; ++axis) {
    const uint64_t stride = axis > 0 ? byte_strides[axis - 1] : 0;
    if (shape[axis] < 1 || shape[axis] > UINT64_C(1) << 32) {
      return refuse("a length is not from 1 to 2^32");
    }
    if (stride % 16 != 0 || stride >> 40) return refuse("a stride is no multiple of 16 under 2^40");
    if (box[axis] < 1 || box[axis] > 256) return refuse("a box's length is not from 1 to 256");
    trace(" %" PRIu32 " of %" PRIu64 " by %" PRIu64, box[axis], shape[axis], stride);
  }
  trace("\n");
  memset(map, 0, 128);
  return 0;
}
