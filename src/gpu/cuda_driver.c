// driver.h on CUDA. Kernels are loaded as CUDA libraries, whose handles serve every device.
#include <pthread.h>
#include <stdatomic.h>

#include "core/status.h"
#include "gpu/cuda_api.h"
#include "gpu/images.h"
#include "gpu/vendor.h"

enum { DEFAULT_SHARED_LIMIT = 48 * 1024, WARP = 32 };

static ja_status query(int device, int attribute, int *value) {
  return ja_cuda_check(ja_cuda.device_attribute(value, attribute, device), "querying",
                       "the device");
}

static ja_status find_device(int32_t ordinal, int *device) {
  JA_TRY(ja_gpu_check_ordinal(ordinal));
  return ja_cuda_check(ja_cuda.device_get(device, ordinal), "finding", "the device");
}

static ja_status detect(int32_t device, ja_target *target) {
  int handle = 0, major = 0, minor = 0;
  JA_TRY(ja_cuda_load());
  JA_TRY(find_device(device, &handle));
  JA_TRY(query(handle, CUDA_DEVICE_MAJOR, &major));
  JA_TRY(query(handle, CUDA_DEVICE_MINOR, &minor));
  *target = (ja_target){.backend = JA_BACKEND_CUDA, .arch = 10 * major + minor};
  return ja_ok();
}

// The stream's context, or else the device's primary one, which stays retained: work is in flight.
static ja_status find_context(const ja_context *context, void **found) {
  if (context->stream) {
    return ja_cuda_check(ja_cuda.stream_context(context->stream, found), "querying", "the stream");
  }
  static void *_Atomic primaries[JA_GPU_MAX_DEVICES];
  int device = 0;
  JA_TRY(find_device(context->device, &device));
  *found = primaries[context->device];
  if (*found) return ja_ok();
  JA_TRY(ja_cuda_check(ja_cuda.primary_context_retain(found, device), "opening", "the device"));
  primaries[context->device] = *found;
  return ja_ok();
}

static ja_status run_in_context(const ja_context *context, ja_gpu_enqueue *enqueue,
                                const void *args) {
  ja_gpu gpu = {.stream = context->stream,
                .workspace = ja_arena_of(context),
                .backend = JA_BACKEND_CUDA,
                .arch = context->target.arch,
                .wave = WARP};
  JA_TRY(ja_cuda_check(ja_cuda.context_device(&gpu.device), "finding", "the device"));
  JA_TRY(query(gpu.device, CUDA_DEVICE_PROCESSORS, &gpu.processors));
  return enqueue(&gpu, args);
}

static ja_status run(const ja_context *context, ja_gpu_enqueue *enqueue, const void *args) {
  if (!ja_gpu_has_images(JA_BACKEND_CUDA)) {
    return ja_fail(JA_UNSUPPORTED, "this build has no NVIDIA kernels; reinstall with nvcc on PATH");
  }
  void *cuda_context = NULL;
  JA_TRY(ja_cuda_load());
  JA_TRY(find_context(context, &cuda_context));
  JA_TRY(ja_cuda_check(ja_cuda.context_push(cuda_context), "selecting", "the device"));
  const ja_status status = run_in_context(context, enqueue, args);
  (void)ja_cuda.context_pop(&cuda_context);
  return status;
}

// Images load on first use, and stay. A failed load is tried again by the next call.
static ja_status load_image(const char *module, int arch, void **library) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static void *libraries[JA_GPU_MAX_IMAGES];
  const ja_gpu_image *image = ja_gpu_find_image(JA_BACKEND_CUDA, arch, module);
  if (!image) return ja_fail(JA_UNSUPPORTED, "this build has no %s for sm_%d", module, arch);
  void **kept = &libraries[image - ja_gpu_images];
  int result = 0;
  (void)pthread_mutex_lock(&lock);
  *library = *kept;
  if (!*library) result = ja_cuda.library_load(library, image->code, NULL, NULL, 0, NULL, NULL, 0);
  if (result == 0) *kept = *library;
  (void)pthread_mutex_unlock(&lock);
  return ja_cuda_check(result, "loading", module);
}

static uint64_t device_bit(const ja_gpu *gpu) {
  return gpu->device < JA_GPU_MAX_DEVICES ? UINT64_C(1) << gpu->device : 0;
}

// Finds the kernel in the image for the target, and lets it have its shared memory on this device.
static ja_status ready_kernel(const ja_gpu *gpu, ja_gpu_function *function, int shared_bytes,
                              void **kernel) {
  const bool hopper = gpu->arch == 90;
  struct ja_gpu_handle *handle = &function->handles[hopper];
  *kernel = handle->kernel;
  if (!*kernel) {
    void *library = NULL;
    JA_TRY(load_image(function->module, hopper ? 90 : 80, &library));
    JA_TRY(ja_cuda_check(ja_cuda.library_kernel(kernel, library, function->name), "finding",
                         function->name));
    handle->kernel = *kernel;
  }

  const uint64_t bit = device_bit(gpu);
  if (shared_bytes <= DEFAULT_SHARED_LIMIT || (handle->large_shared & bit)) return ja_ok();
  const int result = ja_cuda.kernel_set_attribute(CUDA_FUNCTION_MAX_DYNAMIC_SHARED, shared_bytes,
                                                  *kernel, gpu->device);
  if (result == 0) handle->large_shared |= bit;
  return ja_cuda_check(result, "reserving shared memory for", function->name);
}

static ja_status launch(const ja_gpu *gpu, ja_gpu_function *function, ja_gpu_grid grid,
                        const void *params) {
  JA_TRY(ja_gpu_check_blocks(function, grid, INT32_MAX));
  void *kernel = NULL;
  JA_TRY(ready_kernel(gpu, function, grid.shared_bytes, &kernel));
  void *parameter = (void *)params;
  ja_cuda_launch_attribute early = {CUDA_LAUNCH_PROGRAMMATIC_SERIALIZATION, {1}};
  // Later chips run the PTX for 8.0, which lacks the wait.
  const bool starts_early = function->starts_early && gpu->arch == 90;
  const ja_cuda_launch config = {.grid = {(unsigned)grid.blocks, 1, 1},
                                 .block = {(unsigned)grid.threads, 1, 1},
                                 .shared_bytes = (unsigned)grid.shared_bytes,
                                 .stream = gpu->stream,
                                 .attributes = &early,
                                 .attribute_count = starts_early};
  return ja_cuda_check(ja_cuda.launch(&config, kernel, &parameter, NULL), "launching",
                       function->name);
}

const ja_gpu_vendor ja_cuda_vendor = {detect, run, launch};

static ja_status ready_for_clusters(const ja_gpu *gpu, ja_gpu_function *function,
                                    ja_gpu_clusters grid, void **kernel) {
  JA_TRY(ready_kernel(gpu, function, grid.most_shared_bytes, kernel));
  struct ja_gpu_handle *handle = &function->handles[gpu->arch == 90];
  if (handle->large_clusters & device_bit(gpu)) return ja_ok();
  const int result =
      ja_cuda.kernel_set_attribute(CUDA_FUNCTION_LARGE_CLUSTERS, 1, *kernel, gpu->device);
  if (result == 0) handle->large_clusters |= device_bit(gpu);
  return ja_cuda_check(result, "allowing large clusters for", function->name);
}

// The launch points to `size`, which this fills in.
static ja_cuda_launch describe_clusters(ja_gpu_clusters grid, void *stream,
                                        ja_cuda_launch_attribute *size) {
  *size = (ja_cuda_launch_attribute){CUDA_LAUNCH_CLUSTER_DIMENSION,
                                     {.blocks = {(unsigned)grid.blocks, 1, 1}}};
  return (ja_cuda_launch){.grid = {(unsigned)(grid.count * grid.blocks), 1, 1},
                          .block = {(unsigned)grid.threads, 1, 1},
                          .shared_bytes = (unsigned)grid.shared_bytes,
                          .stream = stream,
                          .attributes = size,
                          .attribute_count = 1};
}

ja_status ja_gpu_fit_clusters(const ja_gpu *gpu, ja_gpu_function *function, ja_gpu_clusters *grid) {
  void *kernel = NULL, *loaded = NULL;
  JA_TRY(ready_for_clusters(gpu, function, *grid, &kernel));
  JA_TRY(ja_cuda_check(ja_cuda.kernel_function(&loaded, kernel), "loading", function->name));
  ja_cuda_launch_attribute size;
  const ja_cuda_launch config = describe_clusters(*grid, NULL, &size);
  int resident = 0;
  const int result = ja_cuda.resident_clusters(&resident, loaded, &config);
  grid->count = result == 0 ? (int)ja_min(grid->count, resident) : 0;
  if (result == CUDA_ERROR_CLUSTER_SIZE) return ja_ok();
  return ja_cuda_check(result, "counting the clusters of", function->name);
}

ja_status ja_gpu_launch_clusters(const ja_gpu *gpu, ja_gpu_function *function, ja_gpu_clusters grid,
                                 const void *params) {
  void *kernel = NULL, *parameter = (void *)params;
  JA_TRY(ready_for_clusters(gpu, function, grid, &kernel));
  ja_cuda_launch_attribute attributes[] = {{0}, {CUDA_LAUNCH_PROGRAMMATIC_SERIALIZATION, {1}}};
  ja_cuda_launch config = describe_clusters(grid, gpu->stream, attributes);
  config.attribute_count += function->starts_early;
  // Lone blocks start sooner as no cluster.
  if (grid.blocks == 1) ++config.attributes, --config.attribute_count;
  return ja_cuda_check(ja_cuda.launch(&config, kernel, &parameter, NULL), "launching",
                       function->name);
}

static ja_status encode_map(struct ja_tensor_map *map, const ja_gpu_tiling *tiling, int promotion) {
  uint64_t shape[5], byte_strides[5];
  uint32_t box[5], unit[5];
  for (int axis = 0; axis < tiling->rank; ++axis) {
    shape[axis] = (uint64_t)tiling->shape[axis];
    // An axis of length 1 has no stride of its own, but the driver wants a valid one.
    byte_strides[axis] = shape[axis] > 1 ? 2 * (uint64_t)tiling->strides[axis] : 16;
    if (byte_strides[axis] >> 40) {
      return ja_fail(JA_UNSUPPORTED, "hopper takes strides under 2^40 bytes; split the call");
    }
    box[axis] = (uint32_t)tiling->box[axis];
    unit[axis] = 1;
  }
  const int result = ja_cuda.tensor_map_encode(map, CUDA_MAP_UINT16, (uint32_t)tiling->rank,
                                               tiling->data, shape, byte_strides + 1, box, unit, 0,
                                               CUDA_MAP_SWIZZLE_128B, promotion, 0);
  return ja_cuda_check(result, "describing", "a tensor");
}

ja_status ja_gpu_tensor_map(struct ja_tensor_map *map, const ja_gpu_tiling *tiling) {
  return encode_map(map, tiling, CUDA_MAP_L2_PROMOTION_128B);
}

ja_status ja_gpu_read_ahead_map(struct ja_tensor_map *map, const ja_gpu_tiling *tiling) {
  return encode_map(map, tiling, CUDA_MAP_L2_PROMOTION_256B);
}
