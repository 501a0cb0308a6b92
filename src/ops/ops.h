// Every operator, and what each one's file needs.
#ifndef JA_OPS_OPS_H
#define JA_OPS_OPS_H

#include "core/operator.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"
#include "gpu/gpu.h"
#include "jax_aiter/jax_aiter.h"

// XLA gets a handler for each row.
#define JA_OPERATORS(X)            \
  X(ja_op_attention)               \
  X(ja_op_attention_backward)      \
  X(ja_op_attention_bias_backward) \
  X(ja_op_cast_fp8)                \
  X(ja_op_cast_mxfp4)              \
  X(ja_op_concat_and_cache_mla)    \
  X(ja_op_copy_blocks)             \
  X(ja_op_cross_entropy)           \
  X(ja_op_cross_entropy_backward)  \
  X(ja_op_dequantize)              \
  X(ja_op_dropout)                 \
  X(ja_op_dropout_bytes)           \
  X(ja_op_elementwise)             \
  X(ja_op_elementwise_backward)    \
  X(ja_op_expand_mxfp4)            \
  X(ja_op_gelu_and_mul)            \
  X(ja_op_gelu_and_mul_backward)   \
  X(ja_op_gemm)                    \
  X(ja_op_gemm_a16w4)              \
  X(ja_op_gemm_batched)            \
  X(ja_op_gemm_fp4)                \
  X(ja_op_gemm_scaled)             \
  X(ja_op_gemm_cross_entropy)      \
  X(ja_op_gemm_swiglu)             \
  X(ja_op_gemm_swiglu_backward)    \
  X(ja_op_grouped_gemm)            \
  X(ja_op_grouped_outer)           \
  X(ja_op_layer_norm)              \
  X(ja_op_layer_norm_backward)     \
  X(ja_op_mla)                     \
  X(ja_op_moe_combine)             \
  X(ja_op_moe_gather)              \
  X(ja_op_moe_gating_backward)     \
  X(ja_op_moe_group_sums)          \
  X(ja_op_moe_sort)                \
  X(ja_op_moe_topk)                \
  X(ja_op_moe_topk_backward)       \
  X(ja_op_paged_attention)         \
  X(ja_op_quantize)                \
  X(ja_op_reshape_and_cache)       \
  X(ja_op_rms_norm)                \
  X(ja_op_rms_norm_backward)       \
  X(ja_op_rms_norm_quant)          \
  X(ja_op_rope)                    \
  X(ja_op_rope_qkv)                \
  X(ja_op_rope_qkv_backward)       \
  X(ja_op_rope_tables)             \
  X(ja_op_silu_and_mul)            \
  X(ja_op_silu_and_mul_backward)   \
  X(ja_op_softmax)                 \
  X(ja_op_softmax_backward)

#define JA_DECLARE_OPERATOR(op) extern const ja_operator op;
JA_OPERATORS(JA_DECLARE_OPERATOR)
#undef JA_DECLARE_OPERATOR

// What every norm asks of its residual, its sum and its epsilon.
ja_status ja_check_norm(const ja_tensor *residual, const ja_tensor *sum, float epsilon);
ja_status ja_check_epsilon(float epsilon);

// A cache of 16 bits holds the values themselves, so neither its writer nor its reader has a scale.
ja_status ja_check_cache_scale(const char *name, const ja_tensor *cache, const ja_tensor *scale);

// What paged attention and MLA both ask. The cache's pages are its first axis, and a table or a
// list names `listed_pages` of them.
ja_status ja_check_paged_cache(const char *name, const ja_tensor *cache, ja_dtype of_q,
                               int64_t listed_pages);
ja_status ja_check_paged_queries(int64_t queries, int64_t heads);

#endif
