# Enables CUDA when torch is a CUDA build and there is a toolkit. Sets TOOLKIT_VERSION and
# BUILT_ARCHITECTURES, or else WHY_NO_CUDA. Stops if only the toolkit is missing to use a GPU here.
include(${CMAKE_CURRENT_LIST_DIR}/CudaToolkit.cmake)

set(SEQFUSE_CUDA "$ENV{SEQFUSE_CUDA}" CACHE STRING "ON, OFF, or empty to build CUDA if possible")
set(TORCH_CUDA_ARCH_LIST "$ENV{TORCH_CUDA_ARCH_LIST}" CACHE STRING "Such as \"8.0 9.0+PTX\"")

seqfuse_find_nvcc(nvcc)
set(TOOLKIT_VERSION "")
set(WHY_NO_CUDA "")
if(NOT SEQFUSE_CUDA STREQUAL "" AND NOT SEQFUSE_CUDA)
  set(WHY_NO_CUDA "SEQFUSE_CUDA was off. Unset it and rebuild seqfuse")
elseif(NOT TORCH_CUDA_VERSION)
  set(WHY_NO_CUDA "torch ${TORCH_VERSION} has no CUDA. Install one that has and rebuild seqfuse")
elseif(NOT nvcc)
  string(CONCAT WHY_NO_CUDA "no CUDA toolkit was found. Install CUDA ${TORCH_CUDA_VERSION}, "
    "put nvcc on PATH or set CUDA_HOME, and rebuild seqfuse")
  seqfuse_detect_gpu(has_gpu)
  if(has_gpu)  # pip shows no message of a build that succeeds
    message(FATAL_ERROR "This machine has a GPU and torch has CUDA, but ${WHY_NO_CUDA}. Or set "
      "SEQFUSE_CUDA=OFF to build for the CPU alone.")
  endif()
endif()

if(WHY_NO_CUDA AND SEQFUSE_CUDA)
  message(FATAL_ERROR "SEQFUSE_CUDA is on, but ${WHY_NO_CUDA}.")
elseif(WHY_NO_CUDA)
  message(STATUS "seqfuse: building for the CPU alone: ${WHY_NO_CUDA}")
else()
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    set(CMAKE_CUDA_HOST_COMPILER "$ENV{CUDAHOSTCXX}")
  elseif(NOT CMAKE_CUDA_HOST_COMPILER)
    set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
  endif()
  seqfuse_check_toolkit(TOOLKIT_VERSION "${nvcc}" "${CMAKE_CUDA_HOST_COMPILER}")
  seqfuse_choose_architectures(CMAKE_CUDA_ARCHITECTURES "${nvcc}")
  seqfuse_describe_architectures(BUILT_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
  message(STATUS "seqfuse: CUDA ${TOOLKIT_VERSION} for ${BUILT_ARCHITECTURES}")

  # CMake examines a compiler once for each build folder. Make it look again at a changed one.
  set(toolchain "${nvcc} ${TOOLKIT_VERSION} ${CMAKE_CUDA_HOST_COMPILER}")
  if(NOT toolchain STREQUAL "$CACHE{SEQFUSE_CUDA_TOOLCHAIN}")
    file(REMOVE "${CMAKE_PLATFORM_INFO_DIR}/CMakeCUDACompiler.cmake")
    set(SEQFUSE_CUDA_TOOLCHAIN "${toolchain}" CACHE INTERNAL "")
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${nvcc}")
  get_filename_component(toolkit "${nvcc}/../.." ABSOLUTE)
  file(GLOB _ CONFIGURE_DEPENDS "${toolkit}/lib64/libcudart.so.*")  # for one with older dates
  set(CMAKE_CUDA_COMPILER "${nvcc}")
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which learnt that nvcc has C++20
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
endif()

function(seqfuse_use_toolkit kernels glue)
  list(TRANSFORM CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES PREPEND -isystem OUTPUT_VARIABLE headers)
  foreach(library ${kernels} ${glue})
    target_compile_options(${library} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${headers}>")
    # Changes the command lines, so that another toolkit rebuilds these files.
    target_compile_definitions(${library} PRIVATE SEQFUSE_TOOLKIT_STAMP=${TOOLKIT_VERSION})
  endforeach()
  # A spill doubles a persistent kernel's time. Their lists are tuned for sm_90, and in a build for
  # that alone, a spill is a warning, and so with SEQFUSE_WERROR an error.
  if(CMAKE_CUDA_ARCHITECTURES MATCHES "^90a-real(;90-virtual)?$")
    set(persistent persistent/forward.cu persistent/backward.cu persistent/solo/kernels.cu
      throughput/forward.cu throughput/backward.cu)
    list(TRANSFORM persistent PREPEND ${PROJECT_SOURCE_DIR}/csrc/cuda/recurrent/)
    set_property(SOURCE ${persistent} PROPERTY COMPILE_OPTIONS -Xptxas=--warn-on-spills)
  endif()
  # Keeps a wheel small. Before CUDA 13, it would ask for a newer driver.
  if(CMAKE_CUDA_ARCHITECTURES MATCHES "real;.*real" AND TOOLKIT_VERSION VERSION_GREATER_EQUAL 13)
    target_compile_options(${kernels} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--compress-mode=size>)
  endif()
  # The CUDA runtime is linked statically into the kernels, and kept to them.
  target_link_options(${kernels} PRIVATE "LINKER:--exclude-libs,ALL")
  set_target_properties(${glue} PROPERTIES CUDA_RUNTIME_LIBRARY None)
  # cuBLAS is not named: its symbols resolve to the copy that libtorch_cuda loads.
  target_link_libraries(${glue} PRIVATE ${TORCH_CUDA_LIBRARIES})
endfunction()
