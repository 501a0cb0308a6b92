// The operators that XLA can call. A handler gets no user data, so each needs a function of its
// own.
#include <string.h>

#include "ops/ops.h"
#include "xla/call.h"
#include "xla/frame.h"

#define HANDLER(op)                                             \
  static XLA_FFI_Error *handle_##op(XLA_FFI_CallFrame *frame) { \
    return ja_xla_handle(&(op), frame);                         \
  }
JA_OPERATORS(HANDLER)

typedef struct entry {
  const ja_operator *op;
  XLA_FFI_Handler *handler;
} entry;

#define ENTRY(op) {&(op), handle_##op},
static const entry ENTRIES[] = {JA_OPERATORS(ENTRY)};

static const entry *find(const char *name) {
  for (size_t i = 0; name && i < JA_COUNT(ENTRIES); ++i) {
    if (strcmp(ENTRIES[i].op->name, name) == 0) return &ENTRIES[i];
  }
  return NULL;
}

const char *ja_xla_operator_name(int32_t index) {
  return (size_t)index < JA_COUNT(ENTRIES) ? ENTRIES[index].op->name : NULL;
}

void *ja_xla_handler(const char *name) {
  const entry *found = find(name);
  return found ? (void *)found->handler : NULL;
}

ja_status ja_xla_plan(const char *name, const ja_xla_attribute *attributes, size_t count,
                      ja_plan *plan) {
  const entry *found = find(name);
  if (!found) return ja_fail(JA_INVALID_ARGUMENT, "there is no operator '%s'", name ? name : "");
  ja_xla_call call;
  JA_TRY(ja_xla_decode(found->op, attributes, count, &call));
  return ja_xla_plan_call(found->op, &call, plan);
}
