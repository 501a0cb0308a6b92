add_executable(
  ja_tests
  array.c attention_calls.c attention_problem.c attention_reference.c device.c harness.c main.c
  test_gemm_batched.c test_gemm_swiglu.c test_grouped_gemm.c
  pool.c test_arguments.c test_attention.c test_attention_faults.c test_dropout.c test_gemm.c
  paged_problem.c paged_reference.c test_mla.c test_paged_attention.c
  formats.c gemm_operands.c test_cast.c test_gemm_quantized.c test_quantize.c
  test_act_and_mul.c test_elementwise.c test_seeded_dropout.c
  test_cross_entropy.c
  test_kv_cache.c
  test_moe_arguments.c test_moe_routing.c test_moe_rows.c
  test_norms.c test_rope.c test_softmax.c)
target_link_libraries(ja_tests PRIVATE jax_aiter ja_options m Threads::Threads ${CMAKE_DL_LIBS})
# The program lies beside the library and finds it there, so the two can move to another machine.
set_target_properties(ja_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                          BUILD_RPATH_USE_ORIGIN ON)
add_test(NAME cpu COMMAND ja_tests cpu)
# The plain loop is most of the work, and the sanitisers are here to watch the library.
set_source_files_properties(attention_reference.c paged_reference.c
                            PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)

if(JA_XLA)
  add_executable(ja_xla_pool xla_pool.c ${PROJECT_SOURCE_DIR}/src/xla/thread_pool.c)
  target_include_directories(ja_xla_pool SYSTEM PRIVATE ${JA_XLA_INCLUDE_DIR})
  target_link_libraries(ja_xla_pool PRIVATE ja_options Threads::Threads)
  set_target_properties(ja_xla_pool PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_test(NAME xla_pool COMMAND ja_xla_pool)
endif()
