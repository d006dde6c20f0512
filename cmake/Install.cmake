# Installs the library, its headers and its CMake package. A wheel holds the same tree inside the
# Python package, which is why the folder names are fixed.
include(CMakePackageConfigHelpers)
set(package_dir lib/cmake/seqfuse)

set_target_properties(seqfuse PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
if(NOT CMAKE_INSTALL_RPATH)
  set_target_properties(seqfuse PROPERTIES INSTALL_RPATH "${TORCH_LIBRARY_DIR}")
endif()
install(TARGETS seqfuse EXPORT seqfuse DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY csrc/include/ DESTINATION include)
install(EXPORT seqfuse NAMESPACE seqfuse:: FILE seqfuseTargets.cmake DESTINATION ${package_dir})

configure_package_config_file(cmake/seqfuseConfig.cmake.in seqfuseConfig.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(seqfuseConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/TorchTarget.cmake ${PROJECT_BINARY_DIR}/seqfuseConfig.cmake
  ${PROJECT_BINARY_DIR}/seqfuseConfigVersion.cmake DESTINATION ${package_dir})
