# Decides whether and how CUDA is built, before CMake's own detection, which would take a toolkit
# that does not fit for a missing one.
include(${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake)

# Sets `result` to nvcc's path, or to nothing. A stated choice wins over a search.
function(seqfuse_find_nvcc result)
  set(folders "")
  foreach(home $ENV{CUDA_HOME} $ENV{CUDA_PATH})
    list(APPEND folders "${home}/bin")
  endforeach()
  set(name nvcc)
  if(CMAKE_CUDA_COMPILER)
    set(name "${CMAKE_CUDA_COMPILER}")
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    set(name "$ENV{CUDACXX}")
  endif()
  find_program(found_nvcc "${name}" HINTS ${folders} PATHS /usr/local/cuda/bin NO_CACHE)
  if(NOT found_nvcc)
    set(found_nvcc "")
  endif()
  set(${result} "${found_nvcc}" PARENT_SCOPE)
endfunction()

# Sets `result` to whether this machine has an NVIDIA GPU. A container may lack nvidia-smi.
function(seqfuse_detect_gpu result)
  find_program(smi nvidia-smi NO_CACHE)
  if(smi)
    execute_process(COMMAND "${smi}" -L OUTPUT_VARIABLE gpus RESULT_VARIABLE failed ERROR_QUIET)
  else()
    file(GLOB gpus /dev/nvidia[0-9]*)
    set(failed FALSE)
  endif()
  if(gpus AND NOT failed)
    set(${result} TRUE PARENT_SCOPE)
  else()
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Sets `result` to the toolkit's version. Stops unless it fits seqfuse, torch and `host_compiler`.
function(seqfuse_check_toolkit result nvcc host_compiler)
  set(oldest_toolkit 12.6)  # .ci/run compiles the kernels with it
  set(or_cpu "or set SEQFUSE_CUDA=OFF to build for the CPU alone")
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "V(([0-9]+)\\.[0-9.]+)" _ "${banner}")
  set(version ${CMAKE_MATCH_1})
  set(major ${CMAKE_MATCH_2})
  if(version VERSION_LESS oldest_toolkit)
    message(FATAL_ERROR "seqfuse needs CUDA ${oldest_toolkit} or newer, but ${nvcc} is CUDA "
      "${version}. Point CUDA_HOME at a newer toolkit, such as torch's own version, "
      "${TORCH_CUDA_VERSION}, ${or_cpu}.")
  endif()
  string(REGEX MATCH "^[0-9]+" torch_major "${TORCH_CUDA_VERSION}")
  if(NOT major EQUAL torch_major)
    message(FATAL_ERROR "torch ${TORCH_VERSION} was built with CUDA ${TORCH_CUDA_VERSION}, but "
      "${nvcc} is CUDA ${version}. Point CUDA_HOME at a CUDA ${torch_major} toolkit, install a "
      "torch built with CUDA ${major}, ${or_cpu}.")
  endif()

  execute_process(COMMAND "${nvcc}" -ccbin "${host_compiler}" -E -x cu /dev/null
    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE complaint)
  if(failed)
    execute_process(COMMAND "${host_compiler}" --version OUTPUT_VARIABLE host_banner)
    string(REGEX MATCH "^[^\n]*" host_banner "${host_banner}")
    message(FATAL_ERROR "CUDA ${version} (${nvcc}) does not accept the host compiler "
      "${host_compiler} (${host_banner}). Point CUDAHOSTCXX at one that it supports, such as an "
      "older g++, ${or_cpu}. nvcc said:\n ${complaint}")
  endif()
  set(${result} ${version} PARENT_SCOPE)
endfunction()

function(seqfuse_choose_architectures result nvcc)
  execute_process(COMMAND "${nvcc}" --list-gpu-arch OUTPUT_VARIABLE listing
    COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" known "${listing}")
  if(CMAKE_CUDA_ARCHITECTURES)
    set(architectures ${CMAKE_CUDA_ARCHITECTURES})
  elseif(TORCH_CUDA_ARCH_LIST)
    seqfuse_requested_architectures(architectures "${known}" "${TORCH_CUDA_ARCH_LIST}")
  else()
    seqfuse_default_architectures(architectures "${known}")
  endif()
  seqfuse_with_hopper_features(architectures "${architectures}")
  set(${result} ${architectures} PARENT_SCOPE)
endfunction()
