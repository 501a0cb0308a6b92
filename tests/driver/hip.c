// The stand-in for libamdhip64. A module is its image, and a function its name.
#include <string.h>

#include "gpu/hip_api.h"
#include "state.h"

static const struct {
  const char *arch;
  int processors;
  unsigned most_shared;
} DEVICES[HIP_DEVICES] = {[GFX942] = {"gfx942:sramecc+:xnack-", 304, 64 << 10},
                          [GFX950] = {"gfx950:sramecc+:xnack-", 256, 160 << 10}};

const char *hipGetErrorString(int error) { return error_text(error); }

int hipGetDevice(int *device) {
  *device = selected()->hip_device;
  return injected("query");
}

// Going back to the thread's own device never fails, since nobody could make up for that.
int hipSetDevice(int device) {
  if (device != 0 && injected("select")) return OUT_OF_MEMORY;
  selected()->hip_device = device;
  return 0;
}

int hipGetDevicePropertiesR0600(ja_hip_properties *properties, int device) {
  if (device >= HIP_DEVICES) return INVALID_DEVICE;
  properties->processors = DEVICES[device].processors;
  memcpy(properties->arch, DEVICES[device].arch, strlen(DEVICES[device].arch) + 1);
  return injected("query");
}

void *stand_in_hip_stream(int device) {
  static int ordinals[HIP_DEVICES] = {GFX942, GFX950};
  return &ordinals[device];
}

int hipStreamGetDevice(const int *stream, int *device) {
  *device = *stream;
  return injected("query");
}

int hipThreadExchangeStreamCaptureMode(int *mode) {
  static _Thread_local int current;
  const int before = current;
  current = *mode, *mode = before;
  return 0;
}

int hipModuleLoadData(const void **module, const void *code) {
  if (injected("load")) return OUT_OF_MEMORY;
  take_resource();
  *module = code;
  return 0;
}

int hipModuleGetFunction(const char **function, const void *module, const char *name) {
  *function = name;
  return module ? injected("find") : refuse("no module");
}

int hipModuleLaunchKernel(const char *function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                          unsigned threads, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, void *stream, void **params, void **extra) {
  (void)stream;
  if (!params || extra) return refuse("no parameters");
  if ((uint64_t)blocks * threads > UINT32_MAX) return refuse("the grid has 2^32 threads or more");
  return accept_launch((launch){function, blocks * grid_y * grid_z, threads * block_y * block_z,
                                shared_bytes, DEVICES[selected()->hip_device].most_shared, false});
}
