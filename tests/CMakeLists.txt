file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cc support/*.cc)
add_executable(reshard_tests ${test_sources})
target_include_directories(reshard_tests PRIVATE .)
target_link_libraries(reshard_tests PRIVATE reshard_library "${gtest_LIBRARY}")
set_target_properties(reshard_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
# Optimizing GoogleTest's macros takes longer than the tests run.
target_compile_options(reshard_tests PRIVATE -O0)

# Built here too, so that it is held to the same warnings and linters.
add_executable(first_rows "${PROJECT_SOURCE_DIR}/examples/cpp/first_rows.cc")
target_link_libraries(first_rows PRIVATE reshard_library)
