# Finds the libraries, and defines the target reshard_dependencies.
#
# Those that are missing on Debian or Ubuntu are unpacked into the build folder, which needs no
# root. Their CMake files do not relocate, so all are found by their headers and archives. Archives
# are preferred to shared libraries, so that the installed command stands alone.

set(unpacked "${CMAKE_BINARY_DIR}/packages")

# Each row is: a header, the library or "-", the Debian package, the conda-forge package.
set(dependencies
  "fmt/format.h - libfmt-dev fmt"
  "CLI/CLI.hpp - libcli11-dev cli11"
  "rapidjson/reader.h - rapidjson-dev rapidjson"
  "libdeflate.h deflate libdeflate-dev libdeflate"
  "xxhash.h - libxxhash-dev xxhash"
  "yaml.h yaml libyaml-dev yaml"
  "zlib.h z zlib1g-dev zlib"
  "zstd.h zstd libzstd-dev zstd")
if(RESHARD_TESTS)
  list(APPEND dependencies "gtest/gtest.h gtest libgtest-dev gtest")
endif()

# Sets <package>_INCLUDE and <library>_LIBRARY, and lists what is missing under both of its names.
macro(find_dependencies)
  set(missing_debian "")
  set(missing_conda "")
  set(include_folders "")
  foreach(row IN LISTS dependencies)
    string(REPLACE " " ";" fields "${row}")
    list(POP_FRONT fields header library debian conda)
    find_path(${conda}_INCLUDE "${header}"
      HINTS "$ENV{CONDA_PREFIX}/include" PATHS "${unpacked}/usr/include")
    if(NOT library STREQUAL "-" AND ${conda}_INCLUDE)
      find_library(${library}_LIBRARY NAMES "lib${library}.a" "${library}" NAMES_PER_DIR
        HINTS "${${conda}_INCLUDE}/../lib/${CMAKE_LIBRARY_ARCHITECTURE}" "${${conda}_INCLUDE}/../lib")
    endif()
    if(${conda}_INCLUDE AND (library STREQUAL "-" OR ${library}_LIBRARY))
      list(APPEND include_folders "${${conda}_INCLUDE}")
    else()
      list(APPEND missing_debian ${debian})
      list(APPEND missing_conda ${conda})
    endif()
  endforeach()
endmacro()

find_dependencies()
find_program(APT_GET apt-get)
if(missing_debian AND APT_GET)
  message(STATUS "Unpacking ${missing_debian} into the build folder")
  execute_process(
    COMMAND sh "${PROJECT_SOURCE_DIR}/scripts/unpack-debian-packages" "${unpacked}" ${missing_debian})
  find_dependencies()
endif()
if(missing_debian)
  list(JOIN missing_debian " " missing_debian)
  list(JOIN missing_conda " " missing_conda)
  message(FATAL_ERROR "Some libraries are missing. Install them with one of:\n"
    "  sudo apt-get install ${missing_debian}\n"
    "  conda install -c conda-forge ${missing_conda}")
endif()

find_package(Threads REQUIRED)
add_library(reshard_dependencies INTERFACE)
target_include_directories(reshard_dependencies SYSTEM INTERFACE ${include_folders})
target_link_libraries(reshard_dependencies INTERFACE
  "${deflate_LIBRARY}" "${yaml_LIBRARY}" "${z_LIBRARY}" "${zstd_LIBRARY}" Threads::Threads)
# Clang's sanitizers are archives too, and must stay visible to replace the allocator of libstdc++.
if(NOT RESHARD_FUZZ)
  target_link_options(reshard_dependencies INTERFACE LINKER:--exclude-libs,ALL)
endif()
# A shared library from conda-forge must still be found once the command is installed.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
