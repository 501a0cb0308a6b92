cmake_minimum_required(VERSION 3.20)
project(jax_aiter VERSION 0.1.0 LANGUAGES C)

set(JA_CUDA AUTO CACHE STRING "Compile the NVIDIA kernels: AUTO (if nvcc is found), ON or OFF")
set(JA_ROCM AUTO CACHE STRING "Compile the AMD kernels: AUTO (if clang is found), ON, OFF or SIMULATED")
set(JA_SANITIZE OFF CACHE STRING "Build with sanitizers: ON (ASan and UBSan), THREAD or OFF")
option(JA_XLA "Build the handlers that JAX calls, which need jaxlib's FFI header" ON)
option(JA_WERROR "Treat warnings as errors" OFF)
option(JA_BUILD_TESTS "Build the C tests" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# What all C in the project is compiled with.
add_library(ja_options INTERFACE)
target_include_directories(ja_options INTERFACE include src kernels)
target_compile_options(ja_options INTERFACE -fPIC -fvisibility=hidden -Wall -Wextra
                       $<$<BOOL:${JA_WERROR}>:-Werror>)
include(cmake/sanitizers.cmake)

include(cmake/kernels.cmake)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/core/*.c src/ops/*.c src/gpu/*.c
     src/gpu/cdna/*.c src/gpu/hopper/*.c src/gpu/portable/*.c)
add_library(ja_plans OBJECT ${sources})
target_compile_definitions(ja_plans PRIVATE JA_VERSION="${PROJECT_VERSION}")
target_compile_options(ja_plans PRIVATE ${JA_COVERAGE})
target_link_libraries(ja_plans PRIVATE ja_options)

add_library(jax_aiter SHARED $<TARGET_OBJECTS:ja_plans> ${JA_IMAGES_SOURCE})
target_include_directories(jax_aiter PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(jax_aiter PRIVATE ja_options m Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(jax_aiter PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
add_subdirectory(src/cpu)

if(JA_XLA)
  include(cmake/xla_header.cmake)
  file(GLOB handlers CONFIGURE_DEPENDS src/xla/*.c)
  target_sources(jax_aiter PRIVATE ${handlers})
  target_include_directories(jax_aiter SYSTEM PRIVATE ${JA_XLA_INCLUDE_DIR})
endif()

if(SKBUILD)
  install(TARGETS jax_aiter LIBRARY DESTINATION jax_aiter)
else()
  include(cmake/sdk.cmake)
endif()

if(JA_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
  add_subdirectory(tests/driver)
  add_subdirectory(tests/fuzz)
  add_subdirectory(tests/simulator)
endif()
