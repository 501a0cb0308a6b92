#include "core/steps.h"
#include "ops/ops.h"

enum { MAX_VOCABULARY = 1 << 30 };  // leaves kernels room to step past a row's end in 32 bits

static ja_status check_vocabulary(const ja_tensor *logits) {
  if (logits->shape[1] >= 1 && logits->shape[1] <= MAX_VOCABULARY) return ja_ok();
  return ja_fail(JA_INVALID_ARGUMENT, "logits must have 1 to 2^30 columns, not %lld",
                 (long long)logits->shape[1]);
}

static const ja_field FORWARD_FIELDS[] = {
    JA_FIELD(ja_cross_entropy_args, logits, JA_INPUT, "RV", JA_ANY_FLOAT),
    JA_FIELD(ja_cross_entropy_args, labels, JA_INPUT, "R", JA_ONLY_I32),
    JA_FIELD(ja_cross_entropy_args, label_logits, JA_INPUT, "R", JA_ONLY_F32, .optional = true),
    JA_FIELD(ja_cross_entropy_args, loss, JA_OUTPUT, "R", JA_ONLY_F32),
    JA_FIELD(ja_cross_entropy_args, lse, JA_OUTPUT, "R", JA_ONLY_F32),
};

static ja_status validate_forward(const void *args) {
  return check_vocabulary(&((const ja_cross_entropy_args *)args)->logits);
}

const ja_operator ja_op_cross_entropy = {
    .name = "cross_entropy",
    .args_size = sizeof(ja_cross_entropy_args),
    .fields = FORWARD_FIELDS,
    .field_count = JA_COUNT(FORWARD_FIELDS),
    .validate = validate_forward,
    .kernels = {[JA_FAMILY_CPU] = &ja_cpu_cross_entropy,
                [JA_FAMILY_PORTABLE] = &ja_portable_cross_entropy},
};

ja_status ja_cross_entropy_plan(ja_target target, const ja_cross_entropy_args *args,
                                ja_plan *plan) {
  return ja_operator_plan(&ja_op_cross_entropy, target, args, plan);
}

ja_status ja_cross_entropy(const ja_context *context, const ja_cross_entropy_args *args) {
  return ja_operator_run(&ja_op_cross_entropy, context, args);
}

#define FIELD(...) JA_FIELD(ja_cross_entropy_backward_args, __VA_ARGS__)
static const ja_field BACKWARD_FIELDS[] = {
    FIELD(logits, JA_IN_PLACE, "RV", JA_ANY_FLOAT),
    FIELD(dloss, JA_INPUT, "R", JA_ONLY_F32),
    FIELD(labels, JA_INPUT, "R", JA_ONLY_I32),
    FIELD(label_logits, JA_INPUT, "R", JA_ONLY_F32, .optional = true),
    FIELD(lse, JA_INPUT, "R", JA_ONLY_F32, .optional = true),
    FIELD(loss, JA_OUTPUT, "R", JA_ONLY_F32),
};

static ja_status validate_backward(const void *args) {
  return check_vocabulary(&((const ja_cross_entropy_backward_args *)args)->logits);
}

const ja_operator ja_op_cross_entropy_backward = {
    .name = "cross_entropy_backward",
    .args_size = sizeof(ja_cross_entropy_backward_args),
    .fields = BACKWARD_FIELDS,
    .field_count = JA_COUNT(BACKWARD_FIELDS),
    .validate = validate_backward,
    .kernels = {[JA_FAMILY_CPU] = &ja_cpu_cross_entropy_backward,
                [JA_FAMILY_PORTABLE] = &ja_portable_cross_entropy_backward},
};

ja_status ja_cross_entropy_backward_plan(ja_target target,
                                         const ja_cross_entropy_backward_args *args,
                                         ja_plan *plan) {
  return ja_operator_plan(&ja_op_cross_entropy_backward, target, args, plan);
}

ja_status ja_cross_entropy_backward(const ja_context *context,
                                    const ja_cross_entropy_backward_args *args) {
  return ja_operator_run(&ja_op_cross_entropy_backward, context, args);
}

#define FUSED_FIELD(...) JA_FIELD(ja_gemm_cross_entropy_args, __VA_ARGS__)
static const ja_field FUSED_FIELDS[] = {
    FUSED_FIELD(x, JA_INPUT, "RK", JA_SHARED_FLOAT, .any_strides = true),
    FUSED_FIELD(w, JA_INPUT, "VK", JA_SHARED_FLOAT, .any_strides = true),
    FUSED_FIELD(dloss, JA_INPUT, "R", JA_ONLY_F32),
    FUSED_FIELD(labels, JA_INPUT, "R", JA_ONLY_I32),
    FUSED_FIELD(label_logits, JA_INPUT, "R", JA_ONLY_F32),
    FUSED_FIELD(loss, JA_OUTPUT, "R", JA_ONLY_F32),
    FUSED_FIELD(dlogits, JA_OUTPUT, "RV", JA_SHARED_FLOAT),
    FUSED_FIELD(factors, JA_OUTPUT, "R", JA_ONLY_F32),
};

static ja_status validate_fused(const void *args) {
  return check_vocabulary(&((const ja_gemm_cross_entropy_args *)args)->dlogits);
}

static ja_tensor as_column(const ja_tensor *vector) {
  return (ja_tensor){vector->data, vector->dtype, 2, {vector->shape[0], 1}, {1, 1}};
}

// Here dlogits is the whole gradient. The factors are the softmax of rows of one element: 1.
static ja_status fused_steps(ja_steps *steps, const void *untyped) {
  const ja_gemm_cross_entropy_args *args = untyped;
  const ja_gemm_args product = {sizeof product, args->dlogits, args->x, args->w};
  const ja_cross_entropy_backward_args rows = {.struct_size = sizeof rows,
                                               .loss = args->loss,
                                               .logits = args->dlogits,
                                               .dloss = args->dloss,
                                               .labels = args->labels,
                                               .label_logits = args->label_logits};
  const ja_softmax_args ones = {sizeof ones, as_column(&args->factors), as_column(&args->dloss)};
  JA_TRY(ja_step(steps, &ja_op_gemm, &product));
  JA_TRY(ja_step(steps, &ja_op_cross_entropy_backward, &rows));
  return ja_step(steps, &ja_op_softmax, &ones);
}

JA_STEPS_KERNEL(FUSED_IN_STEPS, fused_steps);

const ja_operator ja_op_gemm_cross_entropy = {
    .name = "gemm_cross_entropy",
    .args_size = sizeof(ja_gemm_cross_entropy_args),
    .fields = FUSED_FIELDS,
    .field_count = JA_COUNT(FUSED_FIELDS),
    .validate = validate_fused,
    .kernels = {[JA_FAMILY_CPU] = &FUSED_IN_STEPS,
                [JA_FAMILY_HOPPER] = &ja_hopper_gemm_cross_entropy,
                [JA_FAMILY_PORTABLE] = &FUSED_IN_STEPS},
};

ja_status ja_gemm_cross_entropy_plan(ja_target target, const ja_gemm_cross_entropy_args *args,
                                     ja_plan *plan) {
  return ja_operator_plan(&ja_op_gemm_cross_entropy, target, args, plan);
}

ja_status ja_gemm_cross_entropy(const ja_context *context, const ja_gemm_cross_entropy_args *args) {
  return ja_operator_run(&ja_op_gemm_cross_entropy, context, args);
}
