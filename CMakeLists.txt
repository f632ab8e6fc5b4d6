cmake_minimum_required(VERSION 3.20)
project(reshard VERSION 0.1.0 LANGUAGES CXX)

option(RESHARD_TESTS "Build the C++ tests" OFF)
option(RESHARD_PYTHON "Build the Python module" OFF)
option(RESHARD_FUZZ "Add the fuzzer, which needs Clang" OFF)
option(RESHARD_UNITY "Compile each folder as one unit, with precompiled headers" ON)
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

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.cc)
list(FILTER library_sources EXCLUDE REGEX "/src/(cli|options)/[^/]*$")
# The registry includes every driver, so that a new format needs only its line there.
file(GLOB drivers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/src" src/formats/*/driver.h)
list(TRANSFORM drivers REPLACE "(.+)" "#include \"\\1\"\n")
list(JOIN drivers "" drivers)
file(CONFIGURE OUTPUT generated/format_drivers.h CONTENT "${drivers}")
set_source_files_properties(src/formats/registry.cc
  PROPERTIES INCLUDE_DIRECTORIES "${PROJECT_BINARY_DIR}/generated")

# The lower layers run for each element or piece. The upper ones run once for each tensor at most,
# so optimizing them as far would only make the build longer.
set(lower_sources ${library_sources})
set(upper_sources ${library_sources})
set(lower_layers "/src/(base|core|storage|kernels|engine|containers)/")
list(FILTER lower_sources INCLUDE REGEX "${lower_layers}")
list(FILTER upper_sources EXCLUDE REGEX "${lower_layers}")
add_library(reshard_lower OBJECT ${lower_sources})
add_library(reshard_upper OBJECT ${upper_sources})
target_link_libraries(reshard_lower PUBLIC reshard_dependencies)
target_link_libraries(reshard_upper PUBLIC reshard_dependencies)
target_compile_options(reshard_upper PRIVATE ${light_optimization})
compile_by_folder(reshard_lower ${common_headers})
compile_by_folder(reshard_upper REUSE_FROM reshard_lower)

# The command, the tests and the Python module take all of the code, and so need no shared library.
add_library(reshard_library STATIC)
target_link_libraries(reshard_library PUBLIC reshard_lower reshard_upper)

file(GLOB command_sources CONFIGURE_DEPENDS src/options/*.cc src/cli/*.cc)
list(FILTER command_sources EXCLUDE REGEX "/main.cc$")
add_library(reshard_command STATIC ${command_sources})
target_compile_options(reshard_command PRIVATE ${light_optimization})
target_link_libraries(reshard_command PUBLIC reshard_library)
compile_by_folder(reshard_command REUSE_FROM reshard_lower)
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
