# Programs that make calls from the operators' tables. The library hides those, so they link its
# objects, with the stand-in drivers and no GPU code.
set(operator_list ${PROJECT_SOURCE_DIR}/src/ops/ops.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${operator_list})
file(READ ${operator_list} operators)
string(REGEX MATCHALL "ja_op_[a-z0-9_]+" operators "${operators}")
list(TRANSFORM operators PREPEND &)
list(JOIN operators ", " operators)

set(empty_images "")
function(add_empty_images backend arch)
  find_modules(modules ${ARGN})
  foreach(module ${modules})
    string(APPEND empty_images "    IMAGE(\"${module}\", ${backend}, ${arch}),\n")
  endforeach()
  set(empty_images "${empty_images}" PARENT_SCOPE)
endfunction()
add_empty_images(CUDA 80 portable/*.c)
add_empty_images(CUDA 90 portable/*.c hopper/*.cu)
add_empty_images(ROCM 942 portable/*.c cdna/*.c)
add_empty_images(ROCM 950 portable/*.c cdna/*.c)
configure_file(tables.c.in tables.c @ONLY)

get_target_property(objects jax_aiter SOURCES)
list(FILTER objects INCLUDE REGEX TARGET_OBJECTS)
add_library(ja_sketches STATIC contents.c mutate.c run.c sketch.c ../c/device.c ../c/pool.c
            ${CMAKE_CURRENT_BINARY_DIR}/tables.c ${objects})
target_include_directories(ja_sketches PUBLIC . ../c)
target_link_libraries(ja_sketches PUBLIC ja_options ja_stand_ins m Threads::Threads ${CMAKE_DL_LIBS})
# The sanitizers are here to watch the library, and would make these slower than its kernels.
set_source_files_properties(contents.c mutate.c run.c sketch.c
                            PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-O2")

function(add_sketch_program name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ja_sketches)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                           BUILD_RPATH_USE_ORIGIN ON)
endfunction()

add_sketch_program(ja_concurrent_calls concurrent_calls.c)
add_test(NAME concurrent_calls COMMAND ja_concurrent_calls)
if(JA_SANITIZE STREQUAL THREAD)
  return()
endif()

add_sketch_program(ja_gemm_cuts gemm_cuts.c)
add_test(NAME gemm_cuts COMMAND ja_gemm_cuts)
add_sketch_program(ja_empty_axes empty_axes.c)
add_test(NAME empty_axes COMMAND ja_empty_axes)
add_sketch_program(ja_replay replay.c)
add_test(NAME findings COMMAND ja_replay ${CMAKE_CURRENT_SOURCE_DIR}/findings.txt)

if(JA_FUZZABLE)
  add_sketch_program(ja_fuzz fuzzer.c)
  target_link_options(ja_fuzz PRIVATE -fsanitize=fuzzer)
  add_test(NAME fuzz COMMAND ja_fuzz -seed=1 -runs=8000 -timeout=60 -verbosity=0 -print_funcs=0)
endif()

# The sanitizers have a heap of their own, and are slow to fork.
if(NOT JA_SANITIZE)
  add_sketch_program(ja_driver_errors driver_errors.c)
  add_test(NAME driver_errors COMMAND ja_driver_errors)
  add_sketch_program(ja_leaks leaks.c)
  add_test(NAME leaks COMMAND ja_leaks)
  # glibc counts the freed blocks in a thread's cache as in use.
  set_tests_properties(leaks PROPERTIES ENVIRONMENT GLIBC_TUNABLES=glibc.malloc.tcache_count=0)
endif()
