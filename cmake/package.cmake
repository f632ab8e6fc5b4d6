# The shared library, its headers, and what find_package(reshard) reads.

include(CMakePackageConfigHelpers)

add_library(reshard_shared SHARED)
set_target_properties(reshard_shared PROPERTIES
  OUTPUT_NAME reshard EXPORT_NAME reshard
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_link_libraries(reshard_shared PRIVATE ${library_objects})
target_compile_features(reshard_shared INTERFACE cxx_std_20)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/reshard")
install(TARGETS reshard_shared EXPORT reshard INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/reshard TYPE INCLUDE)
install(EXPORT reshard NAMESPACE reshard:: FILE reshard-config.cmake DESTINATION "${package_folder}")
write_basic_package_version_file(reshard-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/reshard-config-version.cmake" DESTINATION "${package_folder}")
