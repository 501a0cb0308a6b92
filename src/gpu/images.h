// The compiled GPU kernels in this library. The build writes their table (cmake/kernels.cmake).
#ifndef JA_GPU_IMAGES_H
#define JA_GPU_IMAGES_H

#include "jax_aiter/core.h"

typedef struct ja_gpu_image {
  const char *module;  // its source under kernels/, without the suffix: "hopper/mla"
  ja_backend backend;
  int arch;  // CUDA's 90 holds machine code for 9.0; its 80 holds that for 8.x, and PTX for the
             // rest
  const void *code;
  size_t bytes;
  const char *sha256;  // of the code as it was compiled, in hexadecimal; null if it is simulated
} ja_gpu_image;

enum { JA_GPU_MAX_IMAGES = 256 };

extern const ja_gpu_image ja_gpu_images[];
extern const size_t ja_gpu_image_count;

// False in a build without that vendor's compiler.
bool ja_gpu_has_images(ja_backend backend);

// Null if there is none.
const ja_gpu_image *ja_gpu_find_image(ja_backend backend, int arch, const char *module);

#endif
