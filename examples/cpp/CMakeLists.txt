cmake_minimum_required(VERSION 3.20)
project(reshard_example LANGUAGES CXX)

find_package(reshard REQUIRED)
add_executable(first_rows first_rows.cc)
target_link_libraries(first_rows PRIVATE reshard::reshard)
