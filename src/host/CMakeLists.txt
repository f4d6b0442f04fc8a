# A library of its own, so that the core brings no second thread pool into PyTorch.
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(ottava_host SHARED ${sources})
add_library(ottava::host ALIAS ottava_host)
set_target_properties(ottava_host PROPERTIES EXPORT_NAME host)
target_include_directories(ottava_host PRIVATE ${PROJECT_SOURCE_DIR}/src)
# A GEMM's sums need not round alike on every processor, so they may use FMA.
target_compile_options(ottava_host PRIVATE -ffp-contract=fast -Wno-psabi)
target_link_libraries(ottava_host PUBLIC ottava PRIVATE OpenMP::OpenMP_CXX)
