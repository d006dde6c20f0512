# Imported targets for the torch that Python_EXECUTABLE imports.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import torch; print(torch.__path__[0], torch.__version__, torch.version.cuda or '', sep=';', end='')"
  OUTPUT_VARIABLE torch_facts COMMAND_ERROR_IS_FATAL ANY)
list(GET torch_facts 0 TORCH_ROOT)
list(GET torch_facts 1 TORCH_VERSION)
list(GET torch_facts 2 TORCH_CUDA_VERSION)

add_library(seqfuse::torch INTERFACE IMPORTED)
target_include_directories(seqfuse::torch INTERFACE
  ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
target_link_libraries(seqfuse::torch INTERFACE
  ${TORCH_ROOT}/lib/libtorch_cpu.so ${TORCH_ROOT}/lib/libc10.so)

add_library(seqfuse::torch_cuda INTERFACE IMPORTED)
target_link_libraries(seqfuse::torch_cuda INTERFACE
  ${TORCH_ROOT}/lib/libtorch_cuda.so ${TORCH_ROOT}/lib/libc10_cuda.so)
