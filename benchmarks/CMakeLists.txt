# Each NAME.cpp is a timing program, built on request as the target time_NAME.
file(GLOB programs CONFIGURE_DEPENDS *.cpp)
foreach(program IN LISTS programs)
  cmake_path(GET program STEM name)
  add_executable(time_${name} EXCLUDE_FROM_ALL ${program})
  target_link_libraries(time_${name} PRIVATE seqfuse::seqfuse)
endforeach()
