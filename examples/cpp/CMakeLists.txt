cmake_minimum_required(VERSION 3.25)
project(ottava_example LANGUAGES CXX)

find_package(ottava 0.1 REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE ottava::host)

enable_testing()
foreach(recipe tensorwise delayed mxfp8)
  add_test(NAME ${recipe} COMMAND train ${recipe})
endforeach()
