find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# nanobind's own sources are built here too, and are not held to our warnings.
get_directory_property(warnings COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cc)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${binding_sources})
target_compile_options(_core PRIVATE ${warnings})
target_link_libraries(_core PRIVATE reshard_command)
compile_in_units(_core)

if(SKBUILD)
  install(TARGETS _core DESTINATION reshard)
else()
  # Beside the sources, so that the tests import the package from the checkout.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/reshard")
  # The script to which the command hands a URL over. For a wheel, pip makes it.
  file(GENERATE OUTPUT "${PROJECT_BINARY_DIR}/reshard-python"
    CONTENT "#!/bin/sh\nWORLD_SIZE=1 PYTHONPATH=\"${CMAKE_CURRENT_SOURCE_DIR}\" exec \"${Python_EXECUTABLE}\" -P -m reshard \"$@\"\n"
    FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE)
endif()
