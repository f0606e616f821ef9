cmake_minimum_required(VERSION 3.21)
project(opspec_native LANGUAGES NONE)

# An option that the environment can also set, as pip passes no CMake arguments by default.
macro(opspec_option name help)
  option(${name} "${help}" OFF)
  if(DEFINED ENV{${name}})
    set(${name} "$ENV{${name}}")
  endif()
endmacro()
opspec_option(OPSPEC_WERROR "Make warnings errors")
opspec_option(OPSPEC_SANITIZE "Build with AddressSanitizer and UBSan")
option(OPSPEC_PYTHON "Build the Python module" ON)

# The rest of opspec is useful without the kernels, so their absence must not fail the install.
if(WIN32)
  set(missing "the kernels do not support Windows")
else()
  include(CheckLanguage)
  check_language(CXX)
  if(NOT CMAKE_CXX_COMPILER)
    unset(CMAKE_CXX_COMPILER CACHE)
    set(missing "no working C++ compiler was found when opspec was installed")
  endif()
endif()
if(missing)
  message(WARNING "Skipping the native kernels: ${missing}")
  file(WRITE "${CMAKE_BINARY_DIR}/not-built.txt" "${missing}")
  install(FILES "${CMAKE_BINARY_DIR}/not-built.txt" DESTINATION opspec_native)
  return()
endif()

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
find_package(Threads REQUIRED)
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()

add_library(opspec_options INTERFACE)
target_include_directories(opspec_options INTERFACE . opspec_native/include)
set(cxx_flags -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno)
if(OPSPEC_WERROR)
  list(APPEND cxx_flags -Werror)
endif()
if(OPSPEC_SANITIZE)
  list(APPEND cxx_flags -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  target_link_options(opspec_options INTERFACE -fsanitize=address,undefined)
endif()
target_compile_options(opspec_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")

add_library(opspec_kernels STATIC
  common/api.cpp common/signature.cpp cpu/memory.cpp cpu/targets.cpp cpu/threads.cpp)
target_link_libraries(opspec_kernels PUBLIC opspec_options Threads::Threads)

function(opspec_cpu_target name)
  add_library(opspec_${name} OBJECT
    cpu/conv2d.cpp cpu/conv2d_interleaved.cpp cpu/conv2d_interleaved_input_grad.cpp
    cpu/conv2d_interleaved_weight_grad.cpp cpu/conv2d_planar.cpp cpu/conv2d_planar_weight_grad.cpp
    cpu/depthwise.cpp cpu/hswish.cpp cpu/max_pool2d.cpp cpu/max_pool2d_grad.cpp cpu/norm.cpp
    cpu/norm_grad.cpp cpu/pad.cpp cpu/table.cpp)
  target_link_libraries(opspec_${name} PRIVATE opspec_options)
  target_compile_definitions(opspec_${name} PRIVATE OPSPEC_TARGET=${name})
  target_compile_options(opspec_${name} PRIVATE ${ARGN})
  target_sources(opspec_kernels PRIVATE $<TARGET_OBJECTS:opspec_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  opspec_cpu_target(sse2)
  opspec_cpu_target(avx2 -mavx2 -mfma -mf16c)
  opspec_cpu_target(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  opspec_cpu_target(neon)
else()
  opspec_cpu_target(generic)
endif()

if(NOT OPSPEC_PYTHON)
  return()
endif()

set(OPSPEC_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (where nvcc is found), ON or OFF")
if(NOT "$ENV{OPSPEC_CUDA}" STREQUAL "")
  set(OPSPEC_CUDA "$ENV{OPSPEC_CUDA}")
endif()
if(NOT OPSPEC_SANITIZE)  # The CUDA kernels meet the sanitizers in their emulator.
  include(cuda/kernels.cmake)
  opspec_add_cuda("${OPSPEC_CUDA}")
  target_link_libraries(opspec_kernels PUBLIC $<TARGET_NAME_IF_EXISTS:opspec_cuda>)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS bindings/module.cpp bindings/tensors.cpp)
target_link_libraries(_native PRIVATE opspec_kernels ${CMAKE_DL_LIBS})
install(TARGETS _native DESTINATION opspec_native)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(*u.find_spec('jaxlib').submodule_search_locations)"
  OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(EXISTS "${jaxlib_dir}/include/xla/ffi/api/ffi.h")
  target_sources(_native PRIVATE bindings/xla.cpp)
  target_include_directories(_native SYSTEM PRIVATE "${jaxlib_dir}/include")
  target_compile_definitions(_native PRIVATE OPSPEC_WITH_XLA)
  # GCC reports this one inside XLA's headers, system headers though they are.
  set_source_files_properties(bindings/xla.cpp PROPERTIES COMPILE_OPTIONS -Wno-return-type)
else()
  message(WARNING "jaxlib's headers were not found, so jax-native will be missing")
endif()
