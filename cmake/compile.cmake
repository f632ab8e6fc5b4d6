# Keeps the build short. Most of a file's compile time goes to the standard library's headers and
# templates, so those are parsed once, and neighbouring files are compiled as one unit. Names in
# anonymous namespaces must therefore differ within a unit.

set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# GCC spends a tenth of its time on collecting garbage unless it is given more room.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=786432>)
# From version 13 on, GCC for x86 sets these flags only at -O2 and above. It would then refuse the
# precompiled header in the layers that are optimized less.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-munroll-only-small-loops has_small_loops_flag)
if(has_small_loops_flag)
  add_compile_options(-munroll-only-small-loops -mvzeroupper)
endif()
# -O3 pays only in the loops over elements.
set_source_files_properties(src/kernels/compare.cc src/kernels/elementwise.cc
  src/kernels/strided_copy.cc PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
# A fused multiply and add would round otherwise on processors that have it.
set_source_files_properties(src/kernels/arithmetic.cc
  PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;$<$<CONFIG:Release>:-O3>")
# The formulas and the digests run for each window, unlike the rest of their layer. Also, GCC cannot
# compile newer releases of xxHash at -Og.
set_source_files_properties(src/transforms/arithmetic/formulas.cc src/jobs/inspect/digest.cc
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
# This file must be the first to include fmt.
set_source_files_properties(src/base/formatted.cc
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)

set(common_headers <algorithm> <array> <atomic> <chrono> <deque> <filesystem> <functional> <map>
  <memory> <memory_resource> <mutex> <optional> <ranges> <set> <span> <string> <unordered_map>
  <unordered_set> <variant> <vector>
  "${PROJECT_SOURCE_DIR}/src/base/text.h" "${PROJECT_SOURCE_DIR}/src/core/checkpoint.h"
  "${PROJECT_SOURCE_DIR}/src/core/plan.h" "${PROJECT_SOURCE_DIR}/src/storage/files.h")

# Makes a unit of each folder. Small folders join their parent, since each unit has a fixed cost. Larger
# units would make the build after an edit too slow. Further arguments go to target_precompile_headers.
function(compile_in_units target)
  if(NOT RESHARD_UNITY)
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    get_filename_component(folder "${source}" ABSOLUTE)
    get_filename_component(folder "${folder}" DIRECTORY)
    file(RELATIVE_PATH group "${PROJECT_SOURCE_DIR}" "${folder}")
    if(group MATCHES "^(src/(engine|models|jobs|formats/megatron))/")
      set(group "${CMAKE_MATCH_1}")
    endif()
    string(MAKE_C_IDENTIFIER "${group}" group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  if(ARGV1 STREQUAL "REUSE_FROM")
    target_precompile_headers(${target} ${ARGN})
  elseif(ARGN)
    target_precompile_headers(${target} PRIVATE ${ARGN})
  endif()
endfunction()
