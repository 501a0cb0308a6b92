// The steps that the GEMM launch plans of every GPU family share.
#ifndef JA_GPU_PORTABLE_GEMM_LAYOUT_H
#define JA_GPU_PORTABLE_GEMM_LAYOUT_H

#include "gpu/portable/operand.h"
#include "jax_aiter/gemm.h"

// A family's kernels, by whether the type is f16, and whether a and b have K as their outer axis.
typedef ja_gpu_function ja_gemm_variants[2][2][2];

typedef struct ja_gemm_layout {
  ja_operand a, b, out;  // each with its contiguous axis last
  ja_gpu_function *function;
} ja_gemm_layout;

// Whether a matrix has K as its outer axis.
bool ja_is_transposed(const ja_tensor *matrix);

// The matrix with its contiguous axis last.
ja_tensor ja_as_stored(const ja_tensor *matrix);

// Places a batch's a or b. A matrix that all products share is staged once.
ja_operand ja_place_factors(const ja_tensor *batch, bool transposed, bool whole_vectors,
                            ja_arena *workspace);

// The two kinds of product that have kernels of their own: those with an f32 operand, and of the
// rest those with so few rows of a that reading b is all their cost.
bool ja_has_f32_operand(const ja_gemm_args *args);
bool ja_is_skinny(const ja_gemm_args *args);

// Refuses a product whose coordinates or tile numbers would not fit 32 bits.
ja_status ja_check_gemm_size(const ja_tensor *out, int64_t depth);

// Places all three tensors in whole vectors, and chooses among the variants.
ja_gemm_layout ja_lay_out_gemm(const ja_gemm_args *args, ja_gemm_variants variants,
                               ja_arena *workspace);

// The skinny kernels read a only along K, and their plans choose the function. `whole_vectors` is
// that of ja_place_operand, for a and b. The output always needs it.
ja_gemm_layout ja_lay_out_skinny(const ja_gemm_args *args, bool whole_vectors, ja_arena *workspace);

// The plan of a kernel that needs no workspace but its layout's.
typedef ja_gemm_layout ja_gemm_lay_out(const ja_gemm_args *args, ja_arena *workspace);
ja_status ja_plan_gemm(const ja_gemm_args *args, ja_gemm_lay_out *lay_out, ja_plan *plan);

// Launches the kernel between the copies that its operands need.
ja_status ja_launch_gemm(const ja_gpu *gpu, const ja_gemm_layout *layout, ja_gpu_grid grid,
                         const void *params);

#endif
