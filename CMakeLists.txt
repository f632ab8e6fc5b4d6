cmake_minimum_required(VERSION 3.20)
project(reshard VERSION 0.1.0 LANGUAGES CXX)

option(RESHARD_TESTS "Build the C++ tests" OFF)
option(RESHARD_PYTHON "Build the Python module" OFF)
option(RESHARD_FUZZ "Add the fuzzer, which needs Clang" OFF)
option(RESHARD_UNITY "Compile each folder as one unit, with precompiled headers" ON)
option(RESHARD_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# -O3 doubles the build time, and pays only in the loops over elements.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set_source_files_properties(src/kernels/compare.cc src/kernels/elementwise.cc src/kernels/strided_copy.cc
  PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
# It must be the first to include fmt.
set_source_files_properties(src/base/formatted.cc
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/compile.cmake)

add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion
  -Wno-missing-field-initializers $<$<BOOL:${RESHARD_WERROR}>:-Werror>)
# GCC's guesses about std::variant and std::optional are wrong once it has inlined them.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.cc)
list(FILTER library_sources EXCLUDE REGEX "/src/cli/[^/]*$")
file(GLOB supported_formats CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/src" src/formats/*/support.h)
list(TRANSFORM supported_formats REPLACE "(.+)" "#include \"\\1\"\n")
list(JOIN supported_formats "" supported_formats)
file(CONFIGURE OUTPUT generated/supported_formats.h CONTENT "${supported_formats}")
set_source_files_properties(src/formats/registry.cc
  PROPERTIES INCLUDE_DIRECTORIES "${PROJECT_BINARY_DIR}/generated")

add_library(reshard_objects OBJECT ${library_sources})
target_include_directories(reshard_objects PUBLIC include src)
target_link_libraries(reshard_objects PUBLIC reshard_dependencies)
compile_by_folder(reshard_objects ${common_headers})

# The command, the tests and the Python module take all of the code, and so need no shared library.
add_library(reshard_library STATIC)
target_link_libraries(reshard_library PUBLIC reshard_objects)

file(GLOB command_sources CONFIGURE_DEPENDS src/cli/*.cc)
list(FILTER command_sources EXCLUDE REGEX "/main.cc$")
add_library(reshard_command STATIC ${command_sources})
target_compile_definitions(reshard_command PUBLIC RESHARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(reshard_command PUBLIC reshard_library)
compile_by_folder(reshard_command)
add_executable(reshard src/cli/main.cc)
target_link_libraries(reshard PRIVATE reshard_command)

if(SKBUILD)
  install(TARGETS reshard DESTINATION "${SKBUILD_SCRIPTS_DIR}")
else()
  install(TARGETS reshard)
  include(cmake/package.cmake)
endif()

if(RESHARD_PYTHON)
  add_subdirectory(python)
endif()

if(RESHARD_TESTS)
  add_subdirectory(tests)
elseif(RESHARD_FUZZ)
  include(tests/sanitizers.cmake)
endif()
