# Values for CMAKE_CUDA_ARCHITECTURES. `known` lists what nvcc can build, such as 75;80;90.

# Machine code for each generation (its later members run it too), since a driver that is older than
# the toolkit refuses its PTX. The newest also gets PTX, for GPUs that nvcc does not know.
function(seqfuse_default_architectures result known)
  list(FILTER known INCLUDE REGEX "^(75|([89]|[1-9][0-9])0)$")
  if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
    list(REMOVE_ITEM known 110)  # found only in Arm modules
  endif()
  list(SORT known COMPARE NATURAL)
  list(POP_BACK known newest)
  list(TRANSFORM known APPEND -real)
  set(${result} ${known} ${newest} PARENT_SCOPE)
endfunction()

# From PyTorch's notation, such as "8.0 9.0a+PTX". Lists written for torch often hold architectures
# that are too old for seqfuse or for this nvcc; those are left out. One that is too new gets PTX.
function(seqfuse_requested_architectures result known request)
  set(Turing 7.5+PTX)
  set(Ampere 8.0 8.6+PTX)
  set(Ada 8.9+PTX)
  set(Hopper 9.0+PTX)
  set(Blackwell 10.0 12.0+PTX)
  string(REGEX REPLACE "[ ,]+" ";" entries "${request}")
  foreach(name Turing Ampere Ada Hopper Blackwell)
    string(REPLACE ${name} "${${name}}" entries "${entries}")
  endforeach()

  set(chosen "")
  list(SORT known COMPARE NATURAL)
  list(GET known -1 newest)
  foreach(entry ${entries})
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9])([af]?)(\\+PTX)?$")
      message(FATAL_ERROR "seqfuse cannot read \"${entry}\" in TORCH_CUDA_ARCH_LIST. "
        "Write it like \"8.0 9.0+PTX\".")
    endif()
    set(number ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    if(number GREATER newest)
      list(APPEND chosen ${newest}-virtual)
    elseif(number LESS 75 OR NOT number IN_LIST known)
      message(STATUS "seqfuse: leaving out ${entry}, which this nvcc or seqfuse does not support")
    elseif(CMAKE_MATCH_4)
      list(APPEND chosen ${number}${CMAKE_MATCH_3})
    else()
      list(APPEND chosen ${number}${CMAKE_MATCH_3}-real)
    endif()
  endforeach()
  if(NOT chosen)
    list(JOIN known ", " known)
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST=\"${request}\" holds nothing that can be built: "
      "seqfuse needs 7.5 or newer, and this nvcc knows ${known}. Change it, or set "
      "SEQFUSE_CUDA=OFF to build for the CPU alone.")
  endif()
  list(REMOVE_DUPLICATES chosen)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

# Hopper's machine code is sm_90a, which has wgmma. Its PTX stays plain, so that later GPUs run it.
function(seqfuse_with_hopper_features result architectures)
  string(REGEX REPLACE "(^|;)90(;|$)" "\\190-real;90-virtual\\2" architectures "${architectures}")
  list(TRANSFORM architectures REPLACE "^90-real$" "90a-real")
  list(REMOVE_DUPLICATES architectures)
  set(${result} ${architectures} PARENT_SCOPE)
endfunction()

# In nvcc's notation: 80-real;90 becomes "sm_80 sm_90 compute_90".
function(seqfuse_describe_architectures result architectures)
  list(TRANSFORM architectures REPLACE "^([0-9]+[af]?)$" "sm_\\1 compute_\\1")
  list(TRANSFORM architectures REPLACE "^(.+)-real$" "sm_\\1")
  list(TRANSFORM architectures REPLACE "^(.+)-virtual$" "compute_\\1")
  list(JOIN architectures " " description)
  set(${result} "${description}" PARENT_SCOPE)
endfunction()
