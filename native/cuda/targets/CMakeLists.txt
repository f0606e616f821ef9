# The kernels compiled for the real chips, with spills and every other warning as errors.
set(OPSPEC_WERROR ON)
set(OPSPEC_CUDA_ARCHS 75 80 90)
opspec_add_cuda(AUTO)
if(NOT TARGET opspec_cuda)
  return()
endif()
# Leaves the PTX readable, for the tests that look at its instructions.
target_compile_options(opspec_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress=false>")

# Must fail to build: eight blocks to a multiprocessor leave a thread 32 registers. An sm_75
# cannot hold eight, which is another error.
add_library(spilling OBJECT EXCLUDE_FROM_ALL)
opspec_plant(spilling pad.cu launch.cuh "__launch_bounds__(kThreads)" "__launch_bounds__(kThreads, 8)")
set_target_properties(spilling PROPERTIES CUDA_STANDARD 17)
target_include_directories(spilling PRIVATE $<TARGET_PROPERTY:opspec_cuda,INCLUDE_DIRECTORIES>)
target_compile_options(spilling PRIVATE
  $<FILTER:$<TARGET_PROPERTY:opspec_cuda,COMPILE_OPTIONS>,EXCLUDE,compute_75>)
