find_package(GTest REQUIRED)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
function(ottava_test_options target)
  target_include_directories(${target} PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE -O1 -g1 -Wno-unknown-pragmas)
  target_link_libraries(${target} PRIVATE ottava GTest::gtest)
endfunction()

# The tests themselves are built once, for the harness and for a real GPU.
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS cuda/*_test.cpp)
list(FILTER test_sources EXCLUDE REGEX "/cublas_test\\.cpp$")  # it needs the real library
add_library(test_cases OBJECT ${test_sources} harness/testing.cpp)
ottava_test_options(test_cases)
set_source_files_properties(${test_sources} PROPERTIES COMPILE_OPTIONS -O0)

# The CUDA sources as host C++, with harness/ in place of the runtime and of cuBLASLt.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/*.cu)
file(GLOB_RECURSE launchers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/*.cpp)
list(FILTER launchers EXCLUDE REGEX "/cublas\\.cpp$")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(host_kernels OBJECT ${kernels} ${launchers})
ottava_test_options(host_kernels)
target_include_directories(host_kernels BEFORE PRIVATE harness/include)
target_compile_definitions(host_kernels PRIVATE OTTAVA_FAST_SUBNORMALS)
target_compile_options(host_kernels PRIVATE ${sanitizers} -fno-strict-aliasing)

file(GLOB harness_sources CONFIGURE_DEPENDS harness/*.cpp)
list(FILTER harness_sources EXCLUDE REGEX "/(testing|real_device)\\.cpp$")
add_executable(ottava_tests ${harness_sources})
ottava_test_options(ottava_tests)
target_include_directories(ottava_tests BEFORE PRIVATE harness/include)
target_link_libraries(ottava_tests PRIVATE test_cases host_kernels GTest::gtest_main)
target_link_options(ottava_tests PRIVATE ${sanitizers})
add_test(NAME harness COMMAND ottava_tests)

if(OTTAVA_CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_executable(ottava_cublas_tests cuda/gemm/cublas_test.cpp
    ${PROJECT_SOURCE_DIR}/src/cuda/gemm/cublas.cpp
    ${PROJECT_SOURCE_DIR}/src/cuda/common/runtime.cpp)
  ottava_test_options(ottava_cublas_tests)
  target_link_libraries(ottava_cublas_tests
    PRIVATE GTest::gtest_main CUDA::cublasLt CUDA::cudart_static)
  add_test(NAME cublas COMMAND ottava_cublas_tests)

  # Not a CTest test, because a machine with nvcc need not have a GPU.
  add_executable(ottava_gpu_tests harness/real_device.cpp)
  ottava_test_options(ottava_gpu_tests)
  target_link_libraries(ottava_gpu_tests PRIVATE test_cases GTest::gtest_main CUDA::cudart_static)
  add_dependencies(ottava_gpu_tests ottava_cuda)
endif()
