# Compiles csrc/cuda as plain C++, against the cuda_runtime.h of this folder.
cmake_minimum_required(VERSION 3.24)
project(hopgt_emulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
cmake_path(SET csrc NORMALIZE ${CMAKE_SOURCE_DIR}/../../csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include_directories(. ${csrc})
# Kernels read arrays through vector types, as nvcc allows.
add_compile_options(-Wall -Wextra -Wno-unknown-pragmas -fno-strict-aliasing -ffp-contract=off)

set(plain_flags -O2)
set(sanitized_flags -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)

add_library(scheduler OBJECT scheduler.cpp)
target_compile_options(scheduler PRIVATE -O2)

add_library(bindings OBJECT ${csrc}/cuda/bindings.cpp)
target_link_libraries(bindings PRIVATE pybind11::module)

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${csrc}/cuda/*.cu)
set_source_files_properties(${kernels} samples.cu PROPERTIES LANGUAGE CXX)
foreach(variant plain sanitized)
  Python_add_library(${variant} MODULE WITH_SOABI ${kernels} $<TARGET_OBJECTS:bindings>)
  set_target_properties(${variant} PROPERTIES OUTPUT_NAME cuda LIBRARY_OUTPUT_DIRECTORY ${variant})
  add_executable(samples_${variant} samples.cu)
  foreach(target ${variant} samples_${variant})
    target_link_libraries(${target} PRIVATE scheduler)
    target_compile_options(${target} PRIVATE ${${variant}_flags})
    target_link_options(${target} PRIVATE ${${variant}_flags})
  endforeach()
endforeach()
