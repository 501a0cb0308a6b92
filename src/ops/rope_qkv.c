#include <inttypes.h>

#include "core/steps.h"
#include "ops/ops.h"

#define SHARED_FIELDS(args_type)                                                    \
  JA_FIELD(args_type, cos, JA_INPUT, "PR", JA_ONLY_F32),                            \
      JA_FIELD(args_type, sin, JA_INPUT, "PR", JA_ONLY_F32),                        \
      JA_FIELD(args_type, positions, JA_INPUT, "BT", JA_ONLY_I32, .optional = true, \
               .any_strides = true),                                                \
      JA_FIELD(args_type, interleaved, JA_BOOL), JA_FIELD(args_type, nope_first, JA_BOOL)

static const ja_field FIELDS[] = {
    JA_FIELD(ja_rope_qkv_args, qkv, JA_INPUT, "BTHD", JA_SHARED_FLOAT),
    SHARED_FIELDS(ja_rope_qkv_args),
    JA_FIELD(ja_rope_qkv_args, q, JA_OUTPUT, "BTQD", JA_SHARED_FLOAT),
    JA_FIELD(ja_rope_qkv_args, k, JA_OUTPUT, "BTKD", JA_SHARED_FLOAT),
    JA_FIELD(ja_rope_qkv_args, v, JA_OUTPUT, "BTKD", JA_SHARED_FLOAT),
};

static const ja_field BACKWARD_FIELDS[] = {
    JA_FIELD(ja_rope_qkv_backward_args, dq, JA_INPUT, "BTQD", JA_SHARED_FLOAT),
    JA_FIELD(ja_rope_qkv_backward_args, dk, JA_INPUT, "BTKD", JA_SHARED_FLOAT),
    JA_FIELD(ja_rope_qkv_backward_args, dv, JA_INPUT, "BTKD", JA_SHARED_FLOAT),
    SHARED_FIELDS(ja_rope_qkv_backward_args),
    JA_FIELD(ja_rope_qkv_backward_args, dqkv, JA_OUTPUT, "BTHD", JA_SHARED_FLOAT),
};

// Either direction. `whole` is the call of ja_rope that would rotate every head, but has no out.
typedef struct call {
  ja_rope_args whole;
  const ja_tensor *parts[3];
} call;

static call forward_call(const ja_rope_qkv_args *args) {
  const ja_rope_args whole = {.struct_size = sizeof whole,
                              .x = args->qkv,
                              .cos = args->cos,
                              .sin = args->sin,
                              .positions = args->positions,
                              .interleaved = args->interleaved,
                              .nope_first = args->nope_first};
  return (call){whole, {&args->q, &args->k, &args->v}};
}

static call backward_call(const ja_rope_qkv_backward_args *args) {
  const ja_rope_args whole = {.struct_size = sizeof whole,
                              .x = args->dqkv,
                              .cos = args->cos,
                              .sin = args->sin,
                              .positions = args->positions,
                              .interleaved = args->interleaved,
                              .nope_first = args->nope_first,
                              .transposed = true};
  return (call){whole, {&args->dq, &args->dk, &args->dv}};
}

static ja_status validate_call(call c) {
  const int64_t heads = c.parts[0]->shape[2], kv_heads = c.parts[1]->shape[2];
  if (c.whole.x.shape[2] != heads + 2 * kv_heads) {
    return ja_fail(JA_INVALID_ARGUMENT,
                   "the joint tensor has %" PRId64 " heads, but its parts have %" PRId64
                   " + 2 x %" PRId64,
                   c.whole.x.shape[2], heads, kv_heads);
  }
  return ja_op_rope.validate(&c.whole);
}

// The last part, v, gets tables of no columns, with which ja_rope is a copy.
static ja_status rotate_parts(ja_steps *steps, call c) {
  const ja_tensor *joint = &c.whole.x;
  int64_t first_head = 0;
  for (size_t i = 0; i < JA_COUNT(c.parts); first_head += c.parts[i++]->shape[2]) {
    if (c.parts[i]->shape[2] == 0) continue;
    ja_tensor window = *joint;
    const int64_t offset = first_head * joint->strides[2] * ja_dtype_bytes(joint->dtype);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a plan's address may be null
    window.data = (void *)((uintptr_t)joint->data + (uintptr_t)offset);
    window.shape[2] = c.parts[i]->shape[2];

    ja_rope_args part = c.whole;
    part.x = part.transposed ? *c.parts[i] : window;
    part.out = part.transposed ? window : *c.parts[i];
    if (i == JA_COUNT(c.parts) - 1) part.cos.shape[1] = part.sin.shape[1] = 0;
    JA_TRY(ja_step(steps, &ja_op_rope, &part));
  }
  return ja_ok();
}

static ja_status validate(const void *args) { return validate_call(forward_call(args)); }
static ja_status validate_backward(const void *args) { return validate_call(backward_call(args)); }

static ja_status forward_steps(ja_steps *steps, const void *args) {
  return rotate_parts(steps, forward_call(args));
}

static ja_status backward_steps(ja_steps *steps, const void *args) {
  return rotate_parts(steps, backward_call(args));
}

JA_STEPS_KERNEL(FORWARD, forward_steps);
JA_STEPS_KERNEL(BACKWARD, backward_steps);

const ja_operator ja_op_rope_qkv = {
    .name = "rope_qkv",
    .args_size = sizeof(ja_rope_qkv_args),
    .fields = FIELDS,
    .field_count = JA_COUNT(FIELDS),
    .validate = validate,
    .kernels = {[JA_FAMILY_CPU] = &FORWARD, [JA_FAMILY_PORTABLE] = &FORWARD},
};

const ja_operator ja_op_rope_qkv_backward = {
    .name = "rope_qkv_backward",
    .args_size = sizeof(ja_rope_qkv_backward_args),
    .fields = BACKWARD_FIELDS,
    .field_count = JA_COUNT(BACKWARD_FIELDS),
    .validate = validate_backward,
    .kernels = {[JA_FAMILY_CPU] = &BACKWARD, [JA_FAMILY_PORTABLE] = &BACKWARD},
};

ja_status ja_rope_qkv_plan(ja_target target, const ja_rope_qkv_args *args, ja_plan *plan) {
  return ja_operator_plan(&ja_op_rope_qkv, target, args, plan);
}

ja_status ja_rope_qkv(const ja_context *context, const ja_rope_qkv_args *args) {
  return ja_operator_run(&ja_op_rope_qkv, context, args);
}

ja_status ja_rope_qkv_backward_plan(ja_target target, const ja_rope_qkv_backward_args *args,
                                    ja_plan *plan) {
  return ja_operator_plan(&ja_op_rope_qkv_backward, target, args, plan);
}

ja_status ja_rope_qkv_backward(const ja_context *context, const ja_rope_qkv_backward_args *args) {
  return ja_operator_run(&ja_op_rope_qkv_backward, context, args);
}
