cmake_minimum_required(VERSION 3.20)
project(reshard VERSION 0.2.0 LANGUAGES CXX)

option(RESHARD_TESTS "Build the C++ tests" OFF)
option(RESHARD_PYTHON "Build the Python module" OFF)
option(RESHARD_FUZZ "Add the fuzzer, which needs Clang" OFF)
option(RESHARD_UNITY "Compile neighbouring files as one unit, with precompiled headers" ON)
option(RESHARD_WERROR "Turn warnings on, and treat them as errors" OFF)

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
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/compile.cmake)

include_directories(include src)
add_compile_definitions(RESHARD_VERSION="${PROJECT_VERSION}")
if(RESHARD_WERROR)
  add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion
    -Wno-missing-field-initializers -Werror)
  # GCC's guesses about std::variant and std::optional are wrong once it has inlined them.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" src/*.cc)
list(REMOVE_ITEM all_sources src/cli/main.cc)

# Sets `result` to the sources of some layers, which are given as in "base|core".
function(sources_of result layers)
  list(FILTER all_sources INCLUDE REGEX "^src/(${layers})/")
  list(TRANSFORM all_sources PREPEND "${PROJECT_SOURCE_DIR}/")
  set(${result} ${all_sources} PARENT_SCOPE)
endfunction()

# The registry includes every driver, so that a new format needs only its line there.
file(GLOB drivers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/src" src/formats/*/driver.h)
list(TRANSFORM drivers REPLACE "(.+)" "#include \"\\1\"\n")
list(JOIN drivers "" drivers)
file(CONFIGURE OUTPUT generated/format_drivers.h CONTENT "${drivers}")
set_source_files_properties(src/formats/registry.cc
  PROPERTIES INCLUDE_DIRECTORIES "${PROJECT_BINARY_DIR}/generated")

# This small target makes the precompiled header, so that all others can start as soon as that is
# there. CMake makes it only for a target with a source that uses it.
add_library(reshard_headers OBJECT src/base/formatted.cc src/base/buffer.cc)
target_link_libraries(reshard_headers PUBLIC reshard_dependencies)
compile_in_units(reshard_headers ${common_headers})

# Adds a target with the sources of some layers, which a release builds with the flag `optimization`.
function(add_layers target optimization layers)
  sources_of(sources "${layers}")
  list(FILTER sources EXCLUDE REGEX "/src/base/(formatted|buffer).cc$")
  add_library(${target} OBJECT ${sources})
  target_link_libraries(${target} PUBLIC reshard_dependencies)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:${optimization}>)
  compile_in_units(${target} REUSE_FROM reshard_headers)
endfunction()

# The lower layers run for each element or piece, the middle ones for each tensor and rank, and the
# upper ones mostly once. Optimizing all of them fully would only make the build longer.
set(lower_layers "base|core|storage|kernels|engine|containers")
set(middle_layers "state|formats")
set(upper_layers "models|transforms|jobs|compat|api")
add_layers(reshard_lower -O2 "${lower_layers}")
add_layers(reshard_middle -O1 "${middle_layers}")
add_layers(reshard_upper -Og "${upper_layers}")
add_layers(reshard_front -Og "options|cli")
set(library_objects reshard_lower reshard_headers reshard_middle reshard_upper)

# The command, the tests and the Python module take all of the code, and so need no shared library.
add_library(reshard_library STATIC)
target_link_libraries(reshard_library PUBLIC ${library_objects})
add_library(reshard_command STATIC)
target_link_libraries(reshard_command PUBLIC reshard_front reshard_library)
add_library(reshard_main OBJECT src/cli/main.cc)
target_link_libraries(reshard_main PRIVATE reshard_dependencies)
add_executable(reshard)
target_link_libraries(reshard PRIVATE reshard_main reshard_command)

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
