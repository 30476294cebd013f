# Builds a program on the cuTENSOR that plait finds, and stops here if plait refuses its version.
#
#   cmake -S . -B build -DSM=9.0 && cmake --build build && build/print_version
cmake_minimum_required(VERSION 3.20)
project(print_version LANGUAGES CXX)

set(SM "" CACHE STRING "The architecture of the GPU that will run it, such as 9.0")
set(DRIVER "" CACHE STRING "The release of the driver that will run it, such as 580.65.06")
set(CUTENSOR_RANGE ">=2" CACHE STRING "The versions of cuTENSOR that the program is written for")
find_program(PLAIT plait REQUIRED)

# Sets <NAME>_LIBRARY, _INCLUDE_DIR, _VERSION, _CUDA_MAJOR and _DEPENDENCIES.
macro(plait_locate name)
  set(found "${CMAKE_CURRENT_BINARY_DIR}/plait-${name}.cmake")
  execute_process(COMMAND "${PLAIT}" locate ${name} ${ARGN} --cmake OUTPUT_FILE "${found}" COMMAND_ERROR_IS_FATAL ANY)
  include("${found}")
endmacro()

if(SM)
  set(gpu --sm "${SM}")
endif()
plait_locate(cutensor --version "${CUTENSOR_RANGE}" ${gpu})
plait_locate(cudart --cuda "${CUTENSOR_CUDA_MAJOR}") # cutensor.h includes the runtime's headers
if(NOT CUTENSOR_INCLUDE_DIR OR NOT CUDART_INCLUDE_DIR)
  message(FATAL_ERROR "The headers of ${CUTENSOR_LIBRARY} or of ${CUDART_LIBRARY} are not installed")
endif()

set(machine --cuda "${CUTENSOR_CUDA_MAJOR}" ${gpu})
if(DRIVER)
  list(APPEND machine --driver "${DRIVER}")
endif()
execute_process(
  COMMAND "${PLAIT}" compat "cutensor==${CUTENSOR_VERSION}" ${machine}
  RESULT_VARIABLE refused OUTPUT_VARIABLE reasons ERROR_VARIABLE reasons
)
if(refused)
  message(FATAL_ERROR "plait compat refuses ${CUTENSOR_LIBRARY}:\n${reasons}")
endif()

add_executable(print_version print_version.cpp)
target_include_directories(print_version SYSTEM PRIVATE "${CUTENSOR_INCLUDE_DIR}" "${CUDART_INCLUDE_DIR}")
# The runtime's wheel lacks these headers. Under CUDA 12 they are in a folder of their own.
find_path(CRT_INCLUDE_DIR crt/host_config.h
  HINTS "${CUDART_INCLUDE_DIR}" "${CUDART_INCLUDE_DIR}/../../cuda_nvcc/include" NO_DEFAULT_PATH
)
if(CRT_INCLUDE_DIR)
  target_include_directories(print_version SYSTEM PRIVATE "${CRT_INCLUDE_DIR}")
else()
  message(WARNING "crt/host_config.h is missing: pip install nvidia-cuda-crt, or for CUDA 12 nvidia-cuda-nvcc-cu12")
endif()
target_link_libraries(print_version PRIVATE "${CUTENSOR_LIBRARY}" ${CUTENSOR_DEPENDENCIES})
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # The program names each dependency itself, by an RPATH, so that no copy on LD_LIBRARY_PATH can replace one.
  target_link_options(print_version PRIVATE "LINKER:--no-as-needed,--disable-new-dtags")
endif()
