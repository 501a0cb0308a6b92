// One instruction set's kernels.
#ifndef JA_CPU_TABLE_H
#define JA_CPU_TABLE_H

#include "core/status.h"
#include "cpu/cpu.h"

// Every file of this folder but dispatch.c is compiled once for each instruction set, with JA_ISA
// as its name. A symbol keeps one name in the source, and gets the set's as a suffix in the object.
#define JA_ISA_SYMBOL(name, isa) __asm__(name "." isa)
#define JA_PER_ISA(name) JA_ISA_SYMBOL(name, JA_ISA)

#define JA_TABLE_MEMBER(kernel, isa_kernel) const ja_kernel *isa_kernel;
typedef struct ja_cpu_table {
  JA_CPU_KERNELS(JA_TABLE_MEMBER)
} ja_cpu_table;
#undef JA_TABLE_MEMBER

static inline ja_status planned(ja_plan *plan, const char *kernel, size_t workspace_bytes) {
  plan->kernel = kernel;
  plan->workspace_bytes = workspace_bytes;
  return ja_ok();
}

#ifdef JA_ISA
extern const ja_cpu_table ja_isa_table JA_PER_ISA("ja_isa_table");

#define JA_DECLARE_KERNEL(kernel, isa_kernel) \
  extern const ja_kernel isa_kernel JA_PER_ISA(#isa_kernel);
JA_CPU_KERNELS(JA_DECLARE_KERNEL)
#undef JA_DECLARE_KERNEL
#endif

#endif
