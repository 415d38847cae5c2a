cmake_minimum_required(VERSION 3.20)
project(mtp_bench LANGUAGES CXX)
include(CheckCXXCompilerFlag)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(src ${CMAKE_CURRENT_SOURCE_DIR}/kernels/csrc)
# A compiler that fused a multiply and an add in one tile shape but not in another would make a
# row's result depend on its neighbours. The kernels fuse explicitly.
set(exact_floats -ffp-contract=off -fno-math-errno)

option(MTP_EVERY_TARGET "Fail if the compiler lacks an instruction set" OFF)
option(MTP_THIS_CPU "On x86, only check the source of the instruction sets that this CPU lacks" OFF)

find_package(Threads REQUIRED)
add_library(mtp_engine STATIC
  ${src}/attending.cpp ${src}/attention.cpp ${src}/bus_guard.cpp ${src}/dispatch.cpp ${src}/engine.cpp
  ${src}/feed_forward.cpp ${src}/gated_delta.cpp ${src}/grid_attention.cpp
  ${src}/kv_format.cpp ${src}/operations.cpp ${src}/pool.cpp
  ${src}/readers.cpp ${src}/routing.cpp
  ${src}/program.cpp ${src}/shortlist.cpp)
target_compile_options(mtp_engine PRIVATE ${exact_floats})
target_include_directories(mtp_engine INTERFACE ${src})
target_link_libraries(mtp_engine PUBLIC Threads::Threads)

# Sets `result` to whether the flags (ARGN) enable anything that this CPU lacks.
function(exceeds_this_cpu result)
  set(list_macros ${CMAKE_CXX_COMPILER} -x c++ -dM -E /dev/null -march=native)
  execute_process(COMMAND ${list_macros} OUTPUT_VARIABLE own COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND ${list_macros} ${ARGN} OUTPUT_VARIABLE wanted COMMAND_ERROR_IS_FATAL ANY)
  string(COMPARE NOTEQUAL "${own}" "${wanted}" differs)
  set(${result} ${differs} PARENT_SCOPE)
endfunction()

# Compiles the kernels for one instruction set, if the compiler knows its flags (ARGN). A target with a source file
# of its own only replaces a few kernels of another.
function(add_simd_target name layer)
  set(source ${src}/target/${name}.cpp)
  if(NOT EXISTS ${source})
    set(source ${src}/target/target.cpp)
  endif()
  string(JOIN " " flags ${ARGN})
  check_cxx_compiler_flag("${flags}" compiles_${name})
  if(MTP_THIS_CPU AND compiles_${name} AND layer MATCHES "^AVX")
    exceeds_this_cpu(cannot_run ${ARGN})
  endif()
  if(cannot_run)
    add_custom_target(check_${name} ALL ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -DMTP_TARGET=${name}
      -DMTP_LAYER_${layer} ${ARGN} ${source})
  elseif(compiles_${name})
    add_library(mtp_${name} OBJECT ${source})
    target_compile_definitions(mtp_${name} PRIVATE MTP_TARGET=${name} MTP_LAYER_${layer})
    target_compile_options(mtp_${name} PRIVATE ${exact_floats} ${ARGN})
    target_sources(mtp_engine PRIVATE $<TARGET_OBJECTS:mtp_${name}>)
    target_compile_definitions(mtp_engine PRIVATE MTP_HAS_${name})
  elseif(MTP_EVERY_TARGET)
    message(FATAL_ERROR "this compiler cannot build the ${name} kernels (${flags}); use a newer one")
  endif()
endfunction()

add_simd_target(portable PORTABLE)
set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_simd_target(avx2 AVX2 ${avx2})
  add_simd_target(avx_vnni AVX2 ${avx2} -mavxvnni)
  add_simd_target(avx512 AVX512 ${avx512})
  add_simd_target(avx512_vnni AVX512 ${avx512} -mavx512vnni)
  add_simd_target(avx512_bf16 AVX512 ${avx512} -mavx512bf16)
  add_simd_target(amx AVX512 ${avx512} -mamx-tile -mamx-bf16)
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_simd_target(neon NEON -march=armv8.2-a+dotprod)
  add_simd_target(neon_i8mm NEON -march=armv8.2-a+dotprod+i8mm)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE ${src}/python/module.cpp ${src}/python/layer_operations.cpp
    ${src}/python/readers.cpp)
  target_link_libraries(_native PRIVATE mtp_engine)
  install(TARGETS _native LIBRARY DESTINATION mtp_kernels)
else()  # a plain CMake build, such as a cross build, makes the check of each target against portable
  add_executable(cross_check tests/kernels/cross_check.cpp)
  target_link_libraries(cross_check PRIVATE mtp_engine)
endif()
