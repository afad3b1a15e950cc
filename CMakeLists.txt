cmake_minimum_required(VERSION 3.26)
project(dyadlib LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(FATAL_ERROR "The native kernel needs GCC or Clang, on Linux or macOS.")
endif()

include(CheckCXXSourceCompiles)
include(CheckCXXSymbolExists)
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(SOURCE dyadlib/kernels/csrc)

python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI ${SOURCE}/module.cpp ${SOURCE}/runtime.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# One source, built once for each instruction set. module.cpp chooses among them at run time.
function(add_kernels name)
  add_library(${name} OBJECT ${SOURCE}/kernels.cpp)
  target_compile_definitions(${name} PRIVATE DYAD_ISA=${name})
  target_compile_options(${name} PRIVATE -O2 ${ARGN})
  target_compile_definitions(_native PRIVATE DYAD_HAS_${name})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# Ask the compiler and not the host, which differ in a cross build.
check_cxx_symbol_exists(__x86_64__ "" FOR_X86_64)
check_cxx_symbol_exists(__aarch64__ "" FOR_ARM64)
if(FOR_ARM64)
  add_kernels(neon)
else()
  add_kernels(portable)
endif()
if(FOR_X86_64)
  set(AVX512 -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 ${AVX512})
  check_cxx_source_compiles("int main() { return __builtin_cpu_supports(\"avx512bf16\"); }" KNOWS_BF16)
  if(KNOWS_BF16)
    add_kernels(avx512_bf16 ${AVX512} -mavx512bf16)
  endif()
endif()

install(TARGETS _native DESTINATION dyadlib/kernels)
