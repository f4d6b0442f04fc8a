find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "from importlib.util import find_spec; print(find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_library(torch_cpu_library torch_cpu PATHS ${torch_root}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(ottava_torch MODULE ${sources})
target_include_directories(ottava_torch SYSTEM PRIVATE ${torch_root}/include)
# Only the stable ABI of torch 2.11 is used, so the binary also loads in every later torch.
target_compile_definitions(ottava_torch PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
target_compile_options(ottava_torch PRIVATE -O2 -fvisibility=hidden)
target_link_libraries(ottava_torch PRIVATE ottava ${torch_cpu_library} ${CMAKE_DL_LIBS})

install(TARGETS ottava ottava_torch LIBRARY DESTINATION ottava/lib COMPONENT python)
if(OTTAVA_CUDA)
  install(TARGETS ottava_cuda LIBRARY DESTINATION ottava/lib COMPONENT python)
endif()
