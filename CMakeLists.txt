cmake_minimum_required(VERSION 3.18)
project(glisk LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_kernels NOMINSIZE
  csrc/python/module.cpp csrc/dispatch.cpp csrc/experts.cpp csrc/pool.cpp csrc/selfcheck.cpp
  csrc/isa/portable.cpp)
target_link_libraries(_kernels PRIVATE Threads::Threads)
# No contraction: the compiler could fuse a multiply and an add in one tile shape and not in
# another, and a token's result would then depend on its batch.
target_compile_options(_kernels PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall)

# Only a set's own file gets its flags. A set that the compiler does not know is left out.
function(add_kernel_set name)
  string(TOUPPER ${name} upper)
  list(JOIN ARGN " " flags)
  check_cxx_compiler_flag("${flags}" COMPILES_${upper})
  if(COMPILES_${upper})
    target_sources(_kernels PRIVATE csrc/isa/${name}.cpp)
    set_source_files_properties(csrc/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
    target_compile_definitions(_kernels PRIVATE GLISK_HAS_${upper})
  endif()
endfunction()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
if(processor MATCHES "^(x86_64|amd64|AMD64)$")
  add_kernel_set(avx2 -mavx2 -mfma -mtune=haswell)
  add_kernel_set(avxvnni -mavx2 -mfma -mavxvnni -mtune=haswell)
  set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma)
  add_kernel_set(avx512 ${avx512})
  add_kernel_set(avx512vnni ${avx512} -mavx512vnni)
  add_kernel_set(amx ${avx512} -mavx512vnni -mamx-tile -mamx-int8)
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_kernel_set(neon -march=armv8.2-a+dotprod)
  add_kernel_set(i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

install(TARGETS _kernels LIBRARY DESTINATION glisk/backends/cpu)
