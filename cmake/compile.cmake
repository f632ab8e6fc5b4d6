# Keeps the build short. Most of a file's compile time goes to the standard library's headers and
# templates, so those are parsed once, and the files of one folder are compiled as one unit.
# Names in anonymous namespaces must therefore differ within a folder.

set(common_headers <algorithm> <array> <atomic> <chrono> <deque> <filesystem> <functional> <map>
  <memory> <memory_resource> <mutex> <optional> <ranges> <set> <span> <string> <unordered_map>
  <unordered_set> <variant> <vector> <fmt/core.h>)

# Groups a target's sources by their folder. Further arguments are headers to precompile.
function(compile_by_folder target)
  if(NOT RESHARD_UNITY)
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    get_filename_component(folder "${source}" DIRECTORY)
    file(RELATIVE_PATH group "${PROJECT_SOURCE_DIR}" "${folder}")
    string(MAKE_C_IDENTIFIER "${group}" group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  if(ARGN)
    target_precompile_headers(${target} PRIVATE ${ARGN})
  endif()
endfunction()
