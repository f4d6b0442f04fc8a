cmake_minimum_required(VERSION 3.25)
project(ottava VERSION 0.1.0 LANGUAGES CXX)

include(CheckLanguage)
if(NOT DEFINED OTTAVA_CUDA)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(nvcc_found ON)
  endif()
endif()
option(OTTAVA_CUDA "Build the CUDA back end (default: when nvcc is found)" ${nvcc_found})
option(OTTAVA_TORCH "Build the PyTorch operators" OFF)
option(OTTAVA_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_INSTALL_RPATH "$ORIGIN")

# Without contraction every instruction set rounds alike; the other two let loops vectorise.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off;-fno-trapping-math;-fno-math-errno>")

file(GLOB sources CONFIGURE_DEPENDS src/core/*.cpp src/cpu/*.cpp)
add_library(ottava SHARED ${sources})
add_library(ottava::ottava ALIAS ottava)
target_compile_features(ottava PUBLIC cxx_std_20)
target_compile_options(ottava PRIVATE -fno-semantic-interposition -fvisibility-inlines-hidden)
target_include_directories(ottava
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_link_libraries(ottava PRIVATE ${CMAKE_DL_LIBS})

if(OTTAVA_CUDA)
  add_subdirectory(src/cuda)
endif()
if(OTTAVA_TORCH)
  add_subdirectory(src/torch)
endif()
if(OTTAVA_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
