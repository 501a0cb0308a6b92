// The GPU families, as the operators see them.
#ifndef JA_GPU_GPU_H
#define JA_GPU_GPU_H

#include "core/kernel.h"

extern const ja_kernel ja_cdna_attention;
extern const ja_kernel ja_cdna_attention_backward;
extern const ja_kernel ja_cdna_cast_mxfp4;
extern const ja_kernel ja_cdna_gemm;
extern const ja_kernel ja_cdna_gemm_batched;
extern const ja_kernel ja_cdna_gemm_fp4;
extern const ja_kernel ja_cdna_gemm_scaled;
extern const ja_kernel ja_hopper_attention;
extern const ja_kernel ja_hopper_attention_backward;
extern const ja_kernel ja_hopper_gemm;
extern const ja_kernel ja_hopper_gemm_batched;
extern const ja_kernel ja_hopper_gemm_a16w4;
extern const ja_kernel ja_hopper_gemm_fp4;
extern const ja_kernel ja_hopper_gemm_scaled;
extern const ja_kernel ja_hopper_gemm_skinny;
extern const ja_kernel ja_hopper_gemm_cross_entropy;
extern const ja_kernel ja_hopper_gemm_swiglu;
extern const ja_kernel ja_hopper_gemm_swiglu_backward;
extern const ja_kernel ja_hopper_grouped_gemm;
extern const ja_kernel ja_hopper_grouped_outer;
extern const ja_kernel ja_hopper_layer_norm;
extern const ja_kernel ja_hopper_layer_norm_backward;
extern const ja_kernel ja_hopper_mla;
extern const ja_kernel ja_hopper_rms_norm;
extern const ja_kernel ja_hopper_rms_norm_backward;
extern const ja_kernel ja_hopper_softmax;
extern const ja_kernel ja_hopper_softmax_backward;
extern const ja_kernel ja_portable_attention;
extern const ja_kernel ja_portable_attention_backward;
extern const ja_kernel ja_portable_attention_bias_backward;
extern const ja_kernel ja_portable_cast_fp8;
extern const ja_kernel ja_portable_cast_mxfp4;
extern const ja_kernel ja_portable_copy_blocks;
extern const ja_kernel ja_portable_cross_entropy;
extern const ja_kernel ja_portable_cross_entropy_backward;
extern const ja_kernel ja_portable_dequantize;
extern const ja_kernel ja_portable_dropout;
extern const ja_kernel ja_portable_dropout_bytes;
extern const ja_kernel ja_portable_elementwise;
extern const ja_kernel ja_portable_elementwise_backward;
extern const ja_kernel ja_portable_expand_mxfp4;
extern const ja_kernel ja_portable_gelu_and_mul;
extern const ja_kernel ja_portable_gelu_and_mul_backward;
extern const ja_kernel ja_portable_gemm;
extern const ja_kernel ja_portable_gemm_a16w4;
extern const ja_kernel ja_portable_gemm_batched;
extern const ja_kernel ja_portable_gemm_f32;
extern const ja_kernel ja_portable_gemm_fp4;
extern const ja_kernel ja_portable_gemm_scaled;
extern const ja_kernel ja_portable_gemm_skinny;
extern const ja_kernel ja_portable_grouped_gemm;
extern const ja_kernel ja_portable_grouped_outer;
extern const ja_kernel ja_portable_layer_norm;
extern const ja_kernel ja_portable_layer_norm_backward;
extern const ja_kernel ja_portable_mla;
extern const ja_kernel ja_portable_moe_combine;
extern const ja_kernel ja_portable_moe_gather;
extern const ja_kernel ja_portable_moe_gating_backward;
extern const ja_kernel ja_portable_moe_group_sums;
extern const ja_kernel ja_portable_moe_sort;
extern const ja_kernel ja_portable_moe_topk;
extern const ja_kernel ja_portable_moe_topk_backward;
extern const ja_kernel ja_portable_paged_attention;
extern const ja_kernel ja_portable_quantize;
extern const ja_kernel ja_portable_reshape_and_cache;
extern const ja_kernel ja_portable_rms_norm;
extern const ja_kernel ja_portable_rms_norm_backward;
extern const ja_kernel ja_portable_rms_norm_quant;
extern const ja_kernel ja_portable_rope;
extern const ja_kernel ja_portable_rope_tables;
extern const ja_kernel ja_portable_silu_and_mul;
extern const ja_kernel ja_portable_silu_and_mul_backward;
extern const ja_kernel ja_portable_softmax;
extern const ja_kernel ja_portable_softmax_backward;

#endif
