# The kernels are compiled once for each instruction set; dispatch.c picks one at run time.
set(kernel_sources
    act_and_mul.c elementwise.c seeded_dropout.c
    attention.c attention_backward.c attention_bias_backward.c attention_scores.c attention_tile.c
    cross_entropy.c
    cast_fp8.c cast_mxfp4.c cast_tile.c decode.c dropout.c expand_mxfp4.c gemm.c gemm_blocked.c
    gemm_batched.c gemm_pairs.c gemm_quantized.c gemm_skinny.c gemm_skinny_w4.c
    grouped_gemm.c
    kv_cache.c
    moe_gating.c moe_rows.c moe_sort.c moe_topk.c
    norms.c panel.c quantize.c rope.c softmax.c
    paged_attention.c paged_work.c
    subnormals.c table.c)

function(ja_add_cpu_isa isa)
  add_library(ja_cpu_${isa} OBJECT ${kernel_sources})
  target_link_libraries(ja_cpu_${isa} PRIVATE ja_options)
  target_compile_definitions(ja_cpu_${isa} PRIVATE JA_ISA="${isa}")
  # Only vec_fma fuses: attention's backward pass must round its scores as the forward pass did.
  target_compile_options(ja_cpu_${isa} PRIVATE -ffp-contract=off -fno-math-errno ${JA_COVERAGE} ${ARGN})
  target_sources(jax_aiter PRIVATE $<TARGET_OBJECTS:ja_cpu_${isa}>)
  string(TOUPPER ${isa} name)
  target_compile_definitions(ja_cpu_dispatch PRIVATE JA_HAS_${name})
endfunction()

# Only simd.h has code that the widest instruction set leaves out, so clang-tidy reads the kernels
# in that set alone. This leaves it one file of a narrower set, in a target that is never built.
function(ja_lint_one_file isa)
  set_target_properties(ja_cpu_${isa} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_library(ja_lint_${isa} OBJECT EXCLUDE_FROM_ALL panel.c)
  foreach(property LINK_LIBRARIES COMPILE_DEFINITIONS COMPILE_OPTIONS)
    get_target_property(value ja_cpu_${isa} ${property})
    set_target_properties(ja_lint_${isa} PROPERTIES ${property} "${value}")
  endforeach()
endfunction()

add_library(ja_cpu_dispatch OBJECT dispatch.c)
target_link_libraries(ja_cpu_dispatch PRIVATE ja_options)
target_compile_definitions(ja_cpu_dispatch PRIVATE _GNU_SOURCE) # for sched_getaffinity
target_sources(jax_aiter PRIVATE $<TARGET_OBJECTS:ja_cpu_dispatch>)

ja_add_cpu_isa(baseline)
# Threads share their work alike in every instruction set, so one is enough to look for races.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" AND NOT JA_SANITIZE STREQUAL THREAD)
  ja_add_cpu_isa(avx2 -mavx2 -mfma -mf16c)
  ja_lint_one_file(baseline)
  # A sanitized build runs where it is made, so it leaves out what this processor cannot run.
  if(JA_SANITIZE)
    include(CheckCSourceRuns)
    check_c_source_runs("int main(void) { return !__builtin_cpu_supports(\"avx512vl\"); }" JA_RUNS_AVX512)
  endif()
  if(JA_RUNS_AVX512 OR NOT JA_SANITIZE)
    ja_add_cpu_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
    ja_lint_one_file(avx2)
  endif()
endif()
