// RMSNorm and LayerNorm.
#include "portable/norm_forward.h"
#include "common/overlap.h"

#define DEFINE_ONE(name, type, aligned, in_parts, kept, centers)                  \
  SWEEP_KERNEL name(const params p) {                                             \
    const variant v = {format_of(type, aligned), kept, in_parts, centers, false}; \
    ja_take_turn();                                                               \
    sweep(&p, v);                                                                 \
  }
#define DEFINE(suffix, ...)                            \
  DEFINE_ONE(ja_rms_norm_##suffix, __VA_ARGS__, false) \
  DEFINE_ONE(ja_layer_norm_##suffix, __VA_ARGS__, true)
JA_SWEEP_VARIANTS(DEFINE)
