cmake_minimum_required(VERSION 3.24)
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
project(hopgt LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)
include_directories(csrc)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall$<SEMICOLON>-Wextra$<SEMICOLON>-Wno-psabi>)

# GCC 12 can rewrite a loop's addresses to start from zero, take that for a null dereference, and
# then drop calls to the function as having no effect.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-delete-null-pointer-checks>)

# GCC's OpenMP shares the thread pool of the libgomp that torch has loaded. Any other runtime would
# be a second one in the process, which aborts on macOS, so those builds use plain threads.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT APPLE)
  find_package(OpenMP)
endif()

add_library(cpu_runtime OBJECT csrc/cpu/bindings.cpp csrc/cpu/parallel.cpp csrc/cpu/route_log.cpp)
target_link_libraries(cpu_runtime PUBLIC pybind11::module Threads::Threads
                                         $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

# Each instruction set is a module of its own, so the linker can never hand the AVX-512 copy of an
# inline function to baseline code. Every source in an operator's folder is a kernel.
file(GLOB cpu_kernels CONFIGURE_DEPENDS csrc/cpu/*/*.cpp csrc/cpu/*/*/*.cpp)
function(add_cpu_module name)
  Python_add_library(${name} MODULE WITH_SOABI ${cpu_kernels})
  target_link_libraries(${name} PRIVATE cpu_runtime)
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
endfunction()

add_cpu_module(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt)
  add_cpu_module(avx2 ${avx2_flags})
  # GCC's generic tuning spills pointers into vector registers, where they wait for the arithmetic.
  add_cpu_module(avx512 ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl
                 -mtune=skylake-avx512 -mprefer-vector-width=512)
endif()

# setup.py turns this on where it finds nvcc, and off again if the module does not build.
option(HOPGT_CUDA "Build the CUDA module" OFF)
if(HOPGT_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # Newer devices compile the PTX of sm_90.
  enable_language(CUDA)
  file(GLOB_RECURSE cuda_kernels CONFIGURE_DEPENDS csrc/cuda/*.cu)
  Python_add_library(cuda MODULE WITH_SOABI csrc/cuda/bindings.cpp ${cuda_kernels})
  target_link_libraries(cuda PRIVATE pybind11::module)
  target_compile_options(cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  # A private runtime works beside whichever one torch has loaded.
  set_target_properties(cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden
                                        CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
endif()
