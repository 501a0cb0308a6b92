#include "run.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "contents.h"
#include "core/tensor.h"
#include "stand_in.h"

const gpu_target GPU_TARGETS[GPU_TARGET_COUNT] = {
    {{JA_BACKEND_CUDA, 90, JA_FAMILY_AUTO, 0}, SM_90, stand_in_cuda_stream},
    {{JA_BACKEND_CUDA, 90, JA_FAMILY_PORTABLE, 0}, SM_90, NULL},
    {{JA_BACKEND_CUDA, 80, JA_FAMILY_AUTO, 0}, SM_80, stand_in_cuda_stream},
    {{JA_BACKEND_CUDA, 120, JA_FAMILY_AUTO, 0}, SM_120, NULL},
    {{JA_BACKEND_ROCM, 942, JA_FAMILY_AUTO, 0}, GFX942, NULL},
    {{JA_BACKEND_ROCM, 950, JA_FAMILY_AUTO, 0}, GFX950, stand_in_hip_stream},
    {{JA_BACKEND_ROCM, 950, JA_FAMILY_PORTABLE, 0}, GFX950, NULL},
};

void require(bool holds, const sketch *call, const char *subject, const char *otherwise) {
  if (holds) return;
  char text[MAX_TEXT];
  write_sketch(call, text);
  (void)fprintf(stderr, "FAILED: %s: %s, in\n%s", subject, otherwise, text);
  abort();
}

static bool has_fault(const sketch *call, fault_kind kind) {
  return call->fault[FAULT_KIND] == kind;
}

static ja_target spoiled_target(const sketch *call, ja_target target) {
  if (!has_fault(call, BAD_TARGET)) return target;
  const int32_t value = (int32_t)call->fault[FAULT_VALUE];
  const size_t word = (size_t)call->fault[FAULT_AXIS] % (sizeof target / sizeof value);
  memcpy((char *)&target + word * sizeof value, &value, sizeof value);
  return target;
}

ja_status launch_call(const sketch *call, const gpu_target *gpu) {
  ja_args_storage args;
  ja_plan plan;
  describe_arguments(call, &args);
  const ja_status planned =
      ja_operator_plan(call->op, spoiled_target(call, gpu->target), &args, &plan);
  if (planned.code != JA_OK || has_fault(call, BAD_TARGET)) return planned;
  require(plan.workspace_bytes <= INT64_MAX, call, plan.kernel, "the workspace's size overflows");
  // NOLINTNEXTLINE(performance-no-int-to-ptr): like the tensors' data, it is never read
  void *workspace = (void *)(uintptr_t)(4096 + JA_WORKSPACE_ALIGNMENT);
  const ja_context context = {sizeof context,
                              gpu->target,
                              workspace,
                              plan.workspace_bytes,
                              .stream = gpu->stream ? gpu->stream(gpu->device) : NULL,
                              .device = gpu->device};
  return ja_operator_run(call->op, &context, &args);
}

bool check_on_gpus(const sketch *call) {
  enum { MOST_LAUNCHES = 64 };  // a call of 2^40 tokens may rightly take millions
  if (has_fault(call, BAD_STRUCT_SIZE)) return false;  // it could cut a pointer in two
  bool launched = false, first_is_invalid = false;
  for (int i = 0; i < GPU_TARGET_COUNT; ++i) {
    stand_in_fail("launch", MOST_LAUNCHES);
    const int64_t before = stand_in_launches();
    const ja_status status = launch_call(call, &GPU_TARGETS[i]);
    const int64_t launches = stand_in_launches() - before;
    launched |= launches > 0;
    require(status.code != JA_DRIVER_ERROR || launches == MOST_LAUNCHES, call, "the driver refused",
            status.message);
    const bool invalid = status.code == JA_INVALID_ARGUMENT;
    if (i == 0) first_is_invalid = invalid;
    require(invalid == first_is_invalid || has_fault(call, BAD_TARGET), call,
            "invalid on some targets only", status.message);
  }
  stand_in_fail(NULL, 0);
  return launched;
}

// Memory that ends where its user must stop, for ASan to guard.
typedef struct buffer {
  uint8_t *allocation, *data;
  size_t bytes;
} buffer;

static buffer allocate(size_t misalignment, size_t bytes) {
  void *memory = NULL;
  if (posix_memalign(&memory, 128, misalignment + bytes) != 0) abort();
  return (buffer){memory, (uint8_t *)memory + misalignment, bytes};
}

typedef struct operand {
  buffer memory;
  uint8_t *initial, *first_result;
  uint8_t *owners;  // for each element's worth of memory: 0 in a gap, 2 if elements overlap
} operand;

// NOLINTNEXTLINE(*recursion)
static void count_owners(const ja_tensor *tensor, int axis, uint8_t *owners) {
  if (axis == tensor->rank) {
    *owners += *owners < 2;
    return;
  }
  for (int64_t i = 0; i < tensor->shape[axis]; ++i) {
    count_owners(tensor, axis + 1, owners + i * tensor->strides[axis]);
  }
}

static operand make_operand(const sketch *call, size_t index, const ja_tensor *tensor) {
  size_t count = ja_elements(tensor) > 0;
  for (int axis = 0; axis < tensor->rank && count > 0; ++axis) {
    count += (size_t)((tensor->shape[axis] - 1) * tensor->strides[axis]);
  }
  if (count == 0) return (operand){0};
  const size_t element = (size_t)ja_dtype_bytes(tensor->dtype), bytes = count * element;
  const size_t offset = (uintptr_t)tensor->data % 128 / element * element;  // of a spoilt type too
  const operand made = {allocate(offset, bytes), malloc(bytes), malloc(bytes), calloc(count, 1)};
  const ja_field *field = &call->op->fields[index];
  if (field->kind != JA_OUTPUT) fill_contents(call, index, tensor->dtype, made.initial, count);
  if (ja_is_written(field)) count_owners(tensor, 0, made.owners);
  return made;
}

// Bytes for outputs and workspaces: NaNs and -1, and then large numbers.
static const uint8_t STALE[2] = {0xff, 0x7b};

static void check_operand(const sketch *call, const ja_field *field, const ja_tensor *tensor,
                          const operand *of, int trial) {
  const uint8_t *found = of->memory.data;
  if (!ja_is_written(field)) {
    require(memcmp(found, of->initial, of->memory.bytes) == 0, call, field->name, "was written");
    return;
  }
  if (trial == 0) memcpy(of->first_result, found, of->memory.bytes);
  const int shift = __builtin_ctzll((uint64_t)ja_dtype_bytes(tensor->dtype));
  for (size_t i = 0; i < of->memory.bytes; ++i) {
    const uint8_t owners = of->owners[i >> shift];
    require(owners != 0 || found[i] == of->initial[i], call, field->name, "a gap was written");
    require(owners != 1 || found[i] == of->first_result[i] || has_fault(call, BAD_STRIDE), call,
            field->name, "depends on stale memory, or on the order of tasks");
  }
}

// Returns whether there was something to spoil.
static bool spoil_memory(const sketch *call, ja_context *context, ja_args_storage *args) {
  const bool null = call->fault[FAULT_VALUE] & 1;
  if (has_fault(call, BAD_WORKSPACE) && context->workspace_bytes > 0) {
    if (null) context->workspace = NULL;
    if (!null) --context->workspace_bytes;
    return true;
  }
  const ja_field *field = &call->op->fields[faulty_field(call)];
  if (!has_fault(call, BAD_ADDRESS) || !ja_is_tensor(field)) return false;
  ja_tensor *tensor = ja_member(args, field);
  if (!tensor->data) return false;
  tensor->data = null || ja_dtype_bytes(tensor->dtype) == 1 ? NULL : (char *)tensor->data + 1;
  return true;
}

// `valid` is what validation makes of `args`.
static bool run_twice(const sketch *call, ja_context context, ja_parallel_for *parallel_for,
                      ja_args_storage *args, ja_args_storage *valid) {
  const ja_operator *op = call->op;
  operand operands[MAX_FIELDS] = {0};
  for (size_t i = 0; i < op->field_count; ++i) {
    if (!ja_is_tensor(&op->fields[i])) continue;
    operands[i] = make_operand(call, i, ja_member(valid, &op->fields[i]));
    ((ja_tensor *)ja_member(args, &op->fields[i]))->data = operands[i].memory.data;
  }
  const buffer workspace = allocate(JA_WORKSPACE_ALIGNMENT, context.workspace_bytes);
  context.workspace = workspace.bytes > 0 ? workspace.data : NULL;
  const bool spoiled = spoil_memory(call, &context, args);

  for (int trial = 0; trial < 2; ++trial, context.parallel_for = parallel_for) {
    memset(workspace.data, STALE[trial], workspace.bytes);
    for (size_t i = 0; i < op->field_count; ++i) {
      const operand *of = &operands[i];
      if (!of->initial) continue;
      if (op->fields[i].kind == JA_OUTPUT) memset(of->initial, STALE[trial], of->memory.bytes);
      memcpy(of->memory.data, of->initial, of->memory.bytes);
    }
    const ja_status status = ja_operator_run(op, &context, args);
    require(status.code == (spoiled ? JA_INVALID_ARGUMENT : JA_OK), call,
            spoiled ? "bad memory was not refused" : "planned, and then refused", status.message);
    for (size_t i = 0; i < op->field_count && !spoiled; ++i) {
      const ja_field *field = &op->fields[i];
      if (operands[i].initial)
        check_operand(call, field, ja_member(valid, field), &operands[i], trial);
    }
  }

  free(workspace.allocation);
  for (const operand *of = operands; of < operands + op->field_count; ++of) {
    free(of->memory.allocation), free(of->initial), free(of->first_result), free(of->owners);
  }
  return !spoiled;
}

bool check_on_cpu(const sketch *call, ja_parallel_for *parallel_for) {
  enum { MOST_WORKSPACE = 64 << 20 };
  const ja_operator *op = call->op;
  const ja_target target =
      spoiled_target(call, (ja_target){JA_BACKEND_CPU, (int32_t)call->target[ISA], JA_FAMILY_AUTO,
                                       (int32_t)call->target[THREADS]});
  ja_args_storage args, valid = {0};
  ja_plan plan;
  describe_arguments(call, &args);
  const ja_status status = ja_operator_plan(op, target, &args, &plan);
  if (status.code != JA_OK) {
    require(strncmp(status.message, op->name, strlen(op->name)) == 0, call,
            "the message does not name the operator", status.message);
    return false;
  }
  require(plan.workspace_bytes <= INT64_MAX, call, plan.kernel, "the workspace's size overflows");
  memcpy(&valid, &args, (size_t)ja_min((int64_t)args.struct_size, (int64_t)op->args_size));
  require(ja_validate(op, &valid, false).code == JA_OK, call, plan.kernel, "the call is invalid");
  if (target.backend != JA_BACKEND_CPU || work_of(op, &valid) > MOST_CPU_WORK ||
      plan.workspace_bytes > MOST_WORKSPACE) {
    return false;
  }
  const ja_context context = {sizeof context, target, .workspace_bytes = plan.workspace_bytes};
  return run_twice(call, context, parallel_for, &args, &valid) &&
         strcmp(plan.kernel, "nothing") != 0;
}
