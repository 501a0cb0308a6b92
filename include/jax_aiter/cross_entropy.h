// The softmax cross entropy of rows of logits, in f32. With ja_gemm, on some tokens at a time, it
// gives a language model's loss and gradients without all its logits ever being stored.
//
// V is from 1 to 2^30. Logits are bf16, f16 or f32, and may be -inf. A label outside 0..V-1 belongs
// to another part of the vocabulary: its loss here is 0, and no column is the label's.
//
// `label_logits`, if given, stand in for the logits at the labels. A loss takes on the whole
// rounding error of that one logit but only an average of the others', so its bits count most.
#ifndef JAX_AITER_CROSS_ENTROPY_H
#define JAX_AITER_CROSS_ENTROPY_H

#include "jax_aiter/core.h"

// lse = log(sum(exp(logits))) and loss = lse - logits[label], for each row.
typedef struct ja_cross_entropy_args {
  size_t struct_size;
  ja_tensor loss, lse;     // [R] f32
  ja_tensor logits;        // [R, V]
  ja_tensor labels;        // [R] i32
  ja_tensor label_logits;  // [R] f32, optional
} ja_cross_entropy_args;

JA_API ja_status ja_cross_entropy_plan(ja_target target, const ja_cross_entropy_args *args,
                                       ja_plan *plan);
JA_API ja_status ja_cross_entropy(const ja_context *context, const ja_cross_entropy_args *args);

// Gives the loss too, and replaces the logits with their gradient, rounded once:
// dloss * (exp(logits - lse) - one_hot(label)). It needs no forward call before it.
typedef struct ja_cross_entropy_backward_args {
  size_t struct_size;
  ja_tensor loss;          // [R] f32
  ja_tensor logits;        // [R, V], in place
  ja_tensor dloss;         // [R] f32
  ja_tensor labels;        // [R] i32
  ja_tensor label_logits;  // [R] f32, optional
  ja_tensor lse;           // [R] f32, optional: the whole vocabulary's, if these logits are a part
} ja_cross_entropy_backward_args;

JA_API ja_status ja_cross_entropy_backward_plan(ja_target target,
                                                const ja_cross_entropy_backward_args *args,
                                                ja_plan *plan);
JA_API ja_status ja_cross_entropy_backward(const ja_context *context,
                                           const ja_cross_entropy_backward_args *args);

// ja_cross_entropy_backward of the logits x @ w.T, which are rounded to x's type. Their gradient is
// `dlogits` with each row multiplied by its factor. The kernel chooses the factors, and a product
// of dlogits can take them on its other, smaller side. So Hopper stores exponentials before it
// knows their sum, and never reads the logits.
typedef struct ja_gemm_cross_entropy_args {
  size_t struct_size;
  ja_tensor loss;          // [R] f32
  ja_tensor dlogits;       // [R, V], of x's type
  ja_tensor factors;       // [R] f32
  ja_tensor x, w;          // [R, K] and [V, K], with any strides
  ja_tensor dloss;         // [R] f32
  ja_tensor labels;        // [R] i32
  ja_tensor label_logits;  // [R] f32
} ja_gemm_cross_entropy_args;

JA_API ja_status ja_gemm_cross_entropy_plan(ja_target target,
                                            const ja_gemm_cross_entropy_args *args, ja_plan *plan);
JA_API ja_status ja_gemm_cross_entropy(const ja_context *context,
                                       const ja_gemm_cross_entropy_args *args);

#endif
