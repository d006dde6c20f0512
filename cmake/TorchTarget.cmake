# How the build and the installed CMake package both use the torch package in `folder`.

# Sets TORCH_VERSION, TORCH_MINOR_VERSION and TORCH_CUDA_VERSION, which is empty for a CPU build.
function(seqfuse_read_torch folder)
  file(READ "${folder}/version.py" facts)
  string(REGEX MATCH "\n__version__ = '(([0-9]+[.][0-9]+)[^']*)'" _ "${facts}")
  set(TORCH_VERSION "${CMAKE_MATCH_1}" PARENT_SCOPE)
  set(TORCH_MINOR_VERSION "${CMAKE_MATCH_2}" PARENT_SCOPE)
  string(REGEX MATCH "\ncuda[^=\n]* = '([^']+)'" _ "${facts}")
  set(TORCH_CUDA_VERSION "${CMAKE_MATCH_1}" PARENT_SCOPE)
endfunction()

# Defines seqfuse::torch, and sets TORCH_LIBRARY_DIR and TORCH_CUDA_LIBRARIES.
function(seqfuse_import_torch folder)
  # pip keeps headers and libraries inside the package; conda keeps them in its prefix.
  get_filename_component(conda_prefix "${folder}/../../../.." ABSOLUTE)
  set(search PATHS "${folder}" "${conda_prefix}" NO_DEFAULT_PATH NO_CACHE REQUIRED)
  find_path(torch_include_dir ATen/ATen.h PATH_SUFFIXES include ${search})
  find_path(torch_library_dir libtorch_cpu.so PATH_SUFFIXES lib ${search})
  get_filename_component(TORCH_LIBRARY_DIR "${torch_library_dir}" ABSOLUTE)
  get_filename_component(headers "${torch_include_dir}" ABSOLUTE)

  add_library(seqfuse::torch INTERFACE IMPORTED)
  target_include_directories(seqfuse::torch INTERFACE
    "${headers}" "${headers}/torch/csrc/api/include")
  target_link_libraries(seqfuse::torch INTERFACE
    "${TORCH_LIBRARY_DIR}/libtorch_cpu.so" "${TORCH_LIBRARY_DIR}/libc10.so")
  # conda's torch needs the C++ runtime that lies beside it, which may be newer than the compiler's.
  if(EXISTS "${TORCH_LIBRARY_DIR}/libstdc++.so.6")
    target_link_libraries(seqfuse::torch INTERFACE "${TORCH_LIBRARY_DIR}/libstdc++.so.6")
  endif()
  set(TORCH_LIBRARY_DIR "${TORCH_LIBRARY_DIR}" PARENT_SCOPE)
  set(TORCH_CUDA_LIBRARIES
    "${TORCH_LIBRARY_DIR}/libtorch_cuda.so" "${TORCH_LIBRARY_DIR}/libc10_cuda.so" PARENT_SCOPE)
endfunction()
