# seqfuse._C. It lies beside the glue, since it too fits one minor version of torch.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
Python_add_library(_C MODULE WITH_SOABI ${bindings})
find_library(torch_python torch_python PATHS ${TORCH_DIR}/lib ${TORCH_LIBRARY_DIR}
  NO_DEFAULT_PATH NO_CACHE REQUIRED)
target_link_libraries(_C PRIVATE seqfuse ${torch_python})  # pybind11 comes with torch's headers
add_dependencies(_C seqfuse_cuda)  # which the package loads if torch can use it
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden BUILD_WITH_INSTALL_RPATH ON
  LIBRARY_OUTPUT_DIRECTORY ${output_dir}/${glue_dir} INSTALL_RPATH "$ORIGIN;$ORIGIN/..")

# What NVRTC compiles for seqfuse.scan. Any other header is replaced by scan/prelude.cuh.
file(GLOB kernel_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/csrc
  csrc/core/cells/*.h csrc/core/dtype.h csrc/core/inline.h csrc/core/integer.h csrc/core/pass.h
  csrc/cuda/common/dtype.cuh csrc/cuda/common/ptx_*.cuh csrc/cuda/recurrent/cell.cuh
  csrc/cuda/recurrent/views.h csrc/cuda/recurrent/persistent/*h csrc/cuda/recurrent/persistent/scan/*h)
foreach(header IN LISTS kernel_headers)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES csrc/${header} DESTINATION lib/kernels/${folder})
endforeach()
install(TARGETS _C DESTINATION ${glue_dir} COMPONENT python EXCLUDE_FROM_ALL)
