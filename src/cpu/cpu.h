// The cpu family, as the operators see it.
#ifndef JA_CPU_CPU_H
#define JA_CPU_CPU_H

#include "core/kernel.h"

// Each kernel as an operator names it, and as this folder defines it for one instruction set.
#define JA_CPU_KERNELS(X)                                           \
  X(ja_cpu_attention, ja_isa_attention)                             \
  X(ja_cpu_attention_backward, ja_isa_attention_backward)           \
  X(ja_cpu_attention_bias_backward, ja_isa_attention_bias_backward) \
  X(ja_cpu_cast_fp8, ja_isa_cast_fp8)                               \
  X(ja_cpu_cast_mxfp4, ja_isa_cast_mxfp4)                           \
  X(ja_cpu_copy_blocks, ja_isa_copy_blocks)                         \
  X(ja_cpu_cross_entropy, ja_isa_cross_entropy)                     \
  X(ja_cpu_cross_entropy_backward, ja_isa_cross_entropy_backward)   \
  X(ja_cpu_dequantize, ja_isa_dequantize)                           \
  X(ja_cpu_dropout, ja_isa_dropout)                                 \
  X(ja_cpu_dropout_bytes, ja_isa_dropout_bytes)                     \
  X(ja_cpu_elementwise, ja_isa_elementwise)                         \
  X(ja_cpu_elementwise_backward, ja_isa_elementwise_backward)       \
  X(ja_cpu_expand_mxfp4, ja_isa_expand_mxfp4)                       \
  X(ja_cpu_gelu_and_mul, ja_isa_gelu_and_mul)                       \
  X(ja_cpu_gelu_and_mul_backward, ja_isa_gelu_and_mul_backward)     \
  X(ja_cpu_gemm, ja_isa_gemm)                                       \
  X(ja_cpu_gemm_a16w4, ja_isa_gemm_a16w4)                           \
  X(ja_cpu_gemm_batched, ja_isa_gemm_batched)                       \
  X(ja_cpu_gemm_fp4, ja_isa_gemm_fp4)                               \
  X(ja_cpu_gemm_scaled, ja_isa_gemm_scaled)                         \
  X(ja_cpu_grouped_gemm, ja_isa_grouped_gemm)                       \
  X(ja_cpu_grouped_outer, ja_isa_grouped_outer)                     \
  X(ja_cpu_layer_norm, ja_isa_layer_norm)                           \
  X(ja_cpu_layer_norm_backward, ja_isa_layer_norm_backward)         \
  X(ja_cpu_mla, ja_isa_mla)                                         \
  X(ja_cpu_moe_combine, ja_isa_moe_combine)                         \
  X(ja_cpu_moe_gather, ja_isa_moe_gather)                           \
  X(ja_cpu_moe_gating_backward, ja_isa_moe_gating_backward)         \
  X(ja_cpu_moe_group_sums, ja_isa_moe_group_sums)                   \
  X(ja_cpu_moe_sort, ja_isa_moe_sort)                               \
  X(ja_cpu_moe_topk, ja_isa_moe_topk)                               \
  X(ja_cpu_moe_topk_backward, ja_isa_moe_topk_backward)             \
  X(ja_cpu_paged_attention, ja_isa_paged_attention)                 \
  X(ja_cpu_quantize, ja_isa_quantize)                               \
  X(ja_cpu_reshape_and_cache, ja_isa_reshape_and_cache)             \
  X(ja_cpu_rms_norm, ja_isa_rms_norm)                               \
  X(ja_cpu_rms_norm_backward, ja_isa_rms_norm_backward)             \
  X(ja_cpu_rms_norm_quant, ja_isa_rms_norm_quant)                   \
  X(ja_cpu_rope, ja_isa_rope)                                       \
  X(ja_cpu_rope_tables, ja_isa_rope_tables)                         \
  X(ja_cpu_silu_and_mul, ja_isa_silu_and_mul)                       \
  X(ja_cpu_silu_and_mul_backward, ja_isa_silu_and_mul_backward)     \
  X(ja_cpu_softmax, ja_isa_softmax)                                 \
  X(ja_cpu_softmax_backward, ja_isa_softmax_backward)

#define JA_DECLARE_KERNEL(kernel, isa_kernel) extern const ja_kernel kernel;
JA_CPU_KERNELS(JA_DECLARE_KERNEL)
#undef JA_DECLARE_KERNEL

// This processor's best instruction set, and as many threads as the process may run on.
ja_target ja_cpu_detect(void);

#endif
