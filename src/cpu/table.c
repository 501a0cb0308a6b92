#include "cpu/table.h"

#define ROW(kernel, isa_kernel) .isa_kernel = &(isa_kernel),
const ja_cpu_table ja_isa_table = {JA_CPU_KERNELS(ROW)};
