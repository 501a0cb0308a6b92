// Finds what the processor can do, and hands each call to the best instruction set allowed.
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "core/tensor.h"
#include "cpu/cpu.h"
#include "cpu/table.h"

extern const ja_cpu_table ja_baseline_table JA_ISA_SYMBOL("ja_isa_table", "baseline");

#ifdef JA_HAS_AVX2
#include <cpuid.h>

extern const ja_cpu_table ja_avx2_table JA_ISA_SYMBOL("ja_isa_table", "avx2");
extern const ja_cpu_table ja_avx512_table JA_ISA_SYMBOL("ja_isa_table", "avx512");

static const ja_cpu_table *const tables[] = {
    [JA_CPU_BASELINE] = &ja_baseline_table,
    [JA_CPU_AVX2] = &ja_avx2_table,
#ifdef JA_HAS_AVX512
    [JA_CPU_AVX512] = &ja_avx512_table,
#endif
};

// __builtin_cpu_supports also asks whether the system saves the registers, but older compilers do
// not know F16C by name.
static ja_cpu_isa probe_isa(void) {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  __builtin_cpu_init();
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    return JA_CPU_BASELINE;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool built = sizeof tables / sizeof tables[0] > JA_CPU_AVX512;
  return avx512 && built ? JA_CPU_AVX512 : JA_CPU_AVX2;
}
#else
static const ja_cpu_table *const tables[] = {[JA_CPU_BASELINE] = &ja_baseline_table};

static ja_cpu_isa probe_isa(void) { return JA_CPU_BASELINE; }
#endif

// Remembered, because CPUID traps to the hypervisor in a virtual machine.
static int32_t best_isa(void) {
  static _Atomic int32_t known;
  if (known == JA_CPU_BEST) known = (int32_t)probe_isa();
  return known;
}

static int32_t usable_threads(void) {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return (int32_t)ja_max(sysconf(_SC_NPROCESSORS_ONLN), 1);
}

ja_target ja_cpu_detect(void) {
  return (ja_target){.backend = JA_BACKEND_CPU, .arch = best_isa(), .threads = usable_threads()};
}

static const ja_cpu_table *table_for(ja_target target) {
  const int32_t best = best_isa();
  return tables[target.arch > JA_CPU_BEST && target.arch < best ? target.arch : best];
}

// Defines `kernel`, which forwards to `isa_kernel` in the target's table.
#define FORWARD(kernel, isa_kernel)                                                   \
  static ja_status plan_##kernel(ja_target target, const void *args, ja_plan *plan) { \
    return table_for(target)->isa_kernel->plan(target, args, plan);                   \
  }                                                                                   \
  static ja_status run_##kernel(const ja_context *context, const void *args) {        \
    return table_for(context->target)->isa_kernel->run(context, args);                \
  }                                                                                   \
  const ja_kernel kernel = {plan_##kernel, run_##kernel};
JA_CPU_KERNELS(FORWARD)
