if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90 CACHE STRING "The GPUs to compile for")
endif()
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which is the first to know nvcc's flag for C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
find_package(CUDAToolkit 12.6 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu *.cpp)
add_library(ottava_cuda MODULE ${sources})
target_include_directories(ottava_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(ottava_cuda PRIVATE ottava CUDA::cudart_static CUDA::cublasLt)
set_target_properties(ottava_cuda PROPERTIES
  CUDA_STANDARD 20
  CUDA_RUNTIME_LIBRARY Static
  CUDA_VISIBILITY_PRESET hidden
  CXX_VISIBILITY_PRESET hidden
  INSTALL_RPATH_USE_LINK_PATH ON
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})  # the core looks for it beside itself

# Without contraction the GPU rounds as the CPU does; a kernel that wants an FMA calls fmaf.
target_compile_options(ottava_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;-Xcompiler=-ffp-contract=off>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")

# Off for users, whose compiler may allocate registers otherwise than the one tested.
option(OTTAVA_CUDA_STRICT "Fail on a kernel that spills or uses local memory" ${OTTAVA_TESTS})
if(OTTAVA_CUDA_STRICT)
  target_compile_options(ottava_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warning-as-error;-Werror=cross-execution-space-call>")
endif()
