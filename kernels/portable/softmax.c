// Softmax and its gradient.
#include "portable/softmax.h"
#include "common/overlap.h"

#define DEFINE_ONE(name, type, aligned, in_parts, kept, backward)                  \
  SWEEP_KERNEL name(const params p) {                                              \
    const variant v = {format_of(type, aligned), kept, in_parts, false, backward}; \
    ja_take_turn();                                                                \
    sweep(&p, v);                                                                  \
  }
#define DEFINE(suffix, ...)                           \
  DEFINE_ONE(ja_softmax_##suffix, __VA_ARGS__, false) \
  DEFINE_ONE(ja_softmax_backward_##suffix, __VA_ARGS__, true)
JA_SWEEP_VARIANTS(DEFINE)
