cmake_minimum_required(VERSION 3.26)
project(seqfuse VERSION 0.1.0 LANGUAGES CXX)

option(SEQFUSE_PYTHON "Build the Python package" ON)
option(SEQFUSE_TESTS "Build the C++ tests" OFF)
option(SEQFUSE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH $ORIGIN)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${SEQFUSE_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(csrc csrc/include)

include(cmake/Torch.cmake)
include(cmake/Cuda.cmake)
include(cmake/CpuKernels.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  csrc/args/*.cpp csrc/autograd/*.cpp csrc/cpu/*.cpp csrc/nn/*.cpp csrc/ops/*.cpp
  csrc/runtime/*.cpp)
list(FILTER sources EXCLUDE REGEX "_kernel\\.cpp$")
add_library(seqfuse SHARED ${sources})
add_library(seqfuse::seqfuse ALIAS seqfuse)
target_link_libraries(seqfuse PUBLIC seqfuse::torch)
# The flag, not OpenMP::OpenMP_CXX, so that the runtime is the copy that torch loads.
target_compile_options(seqfuse PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)
target_link_options(seqfuse PRIVATE -fopenmp)
seqfuse_add_cpu_kernels(seqfuse ${PROJECT_SOURCE_DIR}/csrc/cpu)

if(SEQFUSE_WITH_CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cpp csrc/cuda/*.cu)
  target_sources(seqfuse PRIVATE ${cuda_sources})
  target_include_directories(seqfuse SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # cuBLAS is not named: its symbols resolve to the copy that libtorch_cuda loads.
  target_link_libraries(seqfuse PRIVATE seqfuse::torch_cuda)
  target_link_options(seqfuse PRIVATE "LINKER:--exclude-libs,ALL")
endif()

if(SEQFUSE_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  Python_add_library(_C MODULE WITH_SOABI csrc/bindings/module.cpp)
  target_link_libraries(_C PRIVATE seqfuse)
  set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden)
  set_target_properties(seqfuse _C PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/seqfuse)
endif()

if(SEQFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
