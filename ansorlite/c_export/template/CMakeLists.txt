# Build it alone, or add_subdirectory() it and link to net_library.
cmake_minimum_required(VERSION 3.16)
project(net_export C)
if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_library(net_library net.c)
set_target_properties(net_library PROPERTIES
  OUTPUT_NAME @NAME@ C_STANDARD 11 POSITION_INDEPENDENT_CODE ON)
target_include_directories(net_library PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(net_library PUBLIC ${CMAKE_DL_LIBS})

add_executable(net_example net_example.c)
set_target_properties(net_example PROPERTIES C_STANDARD 11)
target_link_libraries(net_example PRIVATE net_library)
