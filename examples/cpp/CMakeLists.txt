cmake_minimum_required(VERSION 3.25)
project(train_ctc LANGUAGES CXX)

find_package(seqfuse REQUIRED)

add_executable(train_ctc train_ctc.cpp)
target_link_libraries(train_ctc PRIVATE seqfuse::seqfuse)
