# The C++ library on its own: what `cmake --install` copies and find_package(ottava) finds.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ottava)
write_basic_package_version_file(ottava-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS ottava ottava_host EXPORT ottava LIBRARY COMPONENT cpp)
if(OTTAVA_CUDA)  # Nothing links with it: the core loads it from beside itself.
  install(TARGETS ottava_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT cpp)
endif()
install(DIRECTORY include/ottava DESTINATION include COMPONENT cpp)
install(EXPORT ottava NAMESPACE ottava:: FILE ottava-config.cmake
  DESTINATION ${package_folder} COMPONENT cpp)
install(FILES ${PROJECT_BINARY_DIR}/ottava-config-version.cmake
  DESTINATION ${package_folder} COMPONENT cpp)

# Builds and runs the example as a user would, against an installed copy.
if(OTTAVA_TESTS)
  add_test(NAME install
    COMMAND ${CMAKE_COMMAND} --install . --component cpp --prefix ${PROJECT_BINARY_DIR}/installed)
  add_test(NAME example
    COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp example
      --build-generator ${CMAKE_GENERATOR}
      --build-options -DCMAKE_PREFIX_PATH=${PROJECT_BINARY_DIR}/installed
      --test-command ${CMAKE_CTEST_COMMAND} --output-on-failure --no-tests=error)
  # The compiler takes each header as a program of its own, and can see only what was installed.
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} include/*.h)
  list(TRANSFORM headers PREPEND installed/)
  add_test(NAME headers
    COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -w -I installed/include
      -x c++ ${headers})
  set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(example headers PROPERTIES FIXTURES_REQUIRED installed)
endif()
