# Builds each *_kernel.cpp under a folder once for every instruction set.
#
# The linker keeps the first copy of an inline function that it meets, so the sets are linked from
# the oldest to the newest: no path can then end up in code of a newer set.
function(seqfuse_add_cpu_kernels library folder)
  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${folder}/*_kernel.cpp)
  if(NOT kernels)
    return()
  endif()
  set(sets baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND sets avx2 avx512)
  endif()
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  foreach(set IN LISTS sets)
    add_library(${library}_${set} OBJECT ${kernels})
    target_compile_options(${library}_${set} PRIVATE -ffp-contract=fast -fno-math-errno ${${set}_flags})
    target_sources(${library} PRIVATE $<TARGET_OBJECTS:${library}_${set}>)
  endforeach()
endfunction()
