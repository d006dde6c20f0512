# seqfuse._C, and the record that the package compares with the running torch before loading it.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
Python_add_library(_C MODULE WITH_SOABI csrc/bindings/module.cpp)
find_library(torch_python torch_python PATHS ${TORCH_DIR}/lib ${TORCH_LIBRARY_DIR}
  NO_DEFAULT_PATH NO_CACHE REQUIRED)
target_link_libraries(_C PRIVATE seqfuse ${torch_python})  # pybind11 comes with torch's headers
# The library lies beside the module when built in place, and in lib/ when installed.
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden
  INSTALL_RPATH "$ORIGIN;$ORIGIN/lib" BUILD_WITH_INSTALL_RPATH ON)
set_target_properties(seqfuse _C PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${SEQFUSE_PACKAGE_DIR})

# Copied after linking, so that it describes the binaries beside it even if a later build fails.
set(record ${PROJECT_BINARY_DIR}/_built_with.json)
file(CONFIGURE OUTPUT ${record} CONTENT [[
{"torch": "@TORCH_VERSION@", "toolkit": "@TOOLKIT_VERSION@"}
]])
set_property(TARGET _C APPEND PROPERTY LINK_DEPENDS ${record})
add_custom_command(TARGET _C POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E copy ${record} ${SEQFUSE_PACKAGE_DIR} VERBATIM)

install(TARGETS _C DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${record} DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
