cmake_minimum_required(VERSION 3.18...3.31)
project(gpunb LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS gpunb/_core/*.c gpunb/_core/*.cpp)
# The taps run once per allocation: optimise for speed, and across files.
nanobind_add_module(native NOMINSIZE LTO ${sources})
target_include_directories(native PRIVATE gpunb/_core)
target_link_libraries(native PRIVATE Python::NumPy ${CMAKE_DL_LIBS})
target_compile_options(native PRIVATE -Wall -Wextra -fno-plt)

install(TARGETS native LIBRARY DESTINATION gpunb/_core)
