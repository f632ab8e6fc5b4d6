# Builds the sources again with sanitizers. None of these targets is built by default.

sources_of(library_sources "${lower_layers}|${middle_layers}|${upper_layers}")
sources_of(command_sources "options|cli")

function(add_sanitized target kind sanitizers)
  if(kind STREQUAL "EXECUTABLE")
    add_executable(${target} EXCLUDE_FROM_ALL ${ARGN})
  else()
    add_library(${target} OBJECT EXCLUDE_FROM_ALL ${ARGN})
  endif()
  target_include_directories(${target} PRIVATE
    "${PROJECT_SOURCE_DIR}/tests" "${PROJECT_BINARY_DIR}/generated")
  target_link_libraries(${target} PRIVATE reshard_dependencies)
  target_compile_definitions(${target} PRIVATE _GLIBCXX_ASSERTIONS)
  target_compile_options(${target} PRIVATE
    ${sanitized_optimization} -g1 -w -fsanitize=${sanitizers} -fno-sanitize-recover=all)
  target_link_options(${target} PRIVATE -fsanitize=${sanitizers})
  set_source_files_properties("${PROJECT_SOURCE_DIR}/src/base/formatted.cc"
    PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
  compile_in_units(${target} ${common_headers})
  set_target_properties(${target} PROPERTIES
    EXPORT_COMPILE_COMMANDS OFF RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
endfunction()

if(RESHARD_FUZZ)
  set(sanitized_optimization -O1)
  sources_of(parser_sources "${lower_layers}|state|models")
  foreach(name name_patterns arithmetic/formulas arithmetic/lora_config arithmetic/module_patterns
      arithmetic/schemes)
    list(APPEND parser_sources "${PROJECT_SOURCE_DIR}/src/transforms/${name}.cc")
  endforeach()
  file(GLOB fuzz_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/tests/fuzz/*.cc")
  add_sanitized(reshard_fuzz EXECUTABLE fuzzer,address,undefined ${parser_sources} ${fuzz_sources})
  target_compile_options(reshard_fuzz PRIVATE
    "-fsanitize-ignorelist=${PROJECT_SOURCE_DIR}/tests/fuzz/ignored.txt")
endif()

if(RESHARD_TESTS)
  # Optimizing would take longer than the tests do.
  set(sanitized_optimization -O0)
  add_sanitized(asan_objects OBJECT address,undefined ${library_sources})
  add_sanitized(reshard_asan EXECUTABLE address,undefined ${command_sources}
    "${PROJECT_SOURCE_DIR}/src/cli/main.cc")
  add_sanitized(reshard_tests_asan EXECUTABLE address,undefined ${test_sources})
  target_link_libraries(reshard_asan PRIVATE asan_objects)
  target_link_libraries(reshard_tests_asan PRIVATE asan_objects "${gtest_LIBRARY}")

  set(threaded_tests ${test_sources})
  list(FILTER threaded_tests INCLUDE REGEX "/tests/(api|base|engine|storage|support)/[^/]*$")
  add_sanitized(reshard_tests_tsan EXECUTABLE thread ${library_sources} ${threaded_tests})
  target_link_libraries(reshard_tests_tsan PRIVATE "${gtest_LIBRARY}")
endif()
