file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cc support/*.cc)
add_executable(reshard_tests ${test_sources})
target_include_directories(reshard_tests PRIVATE .)
target_link_libraries(reshard_tests PRIVATE reshard_library "${gtest_LIBRARY}")
set_target_properties(reshard_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
# Optimizing GoogleTest's macros takes longer than the tests run.
target_compile_options(reshard_tests PRIVATE -O0)
compile_in_units(reshard_tests ${common_headers} <gtest/gtest.h>)

add_library(faults MODULE reliability/faults.cc)
target_link_libraries(faults PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

include(sanitizers.cmake)

add_executable(families_page families/page.cc)
target_link_libraries(families_page PRIVATE reshard_library)
set_target_properties(families_page PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# Built here too, so that they are held to the same warnings and linters.
file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/*.cc)
add_library(fuzz_entry OBJECT ${fuzz_sources})
target_include_directories(fuzz_entry PRIVATE .)
target_link_libraries(fuzz_entry PRIVATE reshard_library)
target_compile_options(fuzz_entry PRIVATE -O0)
compile_in_units(fuzz_entry)
add_executable(first_rows "${PROJECT_SOURCE_DIR}/examples/cpp/first_rows.cc")
target_link_libraries(first_rows PRIVATE reshard_library)

# The command with the example format of CONTRIBUTING.md, added by the one line that it describes.
set(registry "${PROJECT_SOURCE_DIR}/src/formats/registry.cc")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${registry}")
file(READ "${registry}" registry)
string(REPLACE "hf_driver()," "hf_driver(), acme_driver()," registry "${registry}")
file(CONFIGURE OUTPUT acme/registry.cc CONTENT "${registry}" @ONLY)
file(CONFIGURE OUTPUT acme/format_drivers.h
  CONTENT "${drivers}#include \"${PROJECT_SOURCE_DIR}/examples/acme/driver.h\"\n")
add_executable(reshard_acme "${CMAKE_CURRENT_BINARY_DIR}/acme/registry.cc")
target_compile_options(reshard_acme PRIVATE -O0)
target_link_libraries(reshard_acme PRIVATE reshard_main reshard_command)
set_target_properties(reshard_acme PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
