# One library for each instruction set, chosen at load: a wheel built on one node runs on another.
cmake_minimum_required(VERSION 3.19)
project(gemma_kernels LANGUAGES CXX)

include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# No contraction: the source alone decides where a product is rounded, in every copy of an inlined loop.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno -fno-strict-aliasing)

add_library(common OBJECT arguments.cc ffi.cc placement.cc pool.cc self_test.cc)
target_include_directories(common SYSTEM PRIVATE ${JAXLIB}/include)

# The compiler may know a flag whose instructions the assembler does not, as with AMX before binutils 2.36.
set(NEWEST_avx512 "vpdpbusd %zmm0, %zmm0, %zmm0")
set(NEWEST_avx512bf16 "vdpbf16ps %zmm0, %zmm0, %zmm0")
set(NEWEST_amx "tilerelease")
set(NEWEST_i8mm "smmla v0.4s, v0.16b, v0.16b")

# A variant that cannot be built is left out, and the next best serves its CPUs.
function(add_variant name)
  if(ARGN)
    list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
    check_cxx_source_compiles("int main() { asm volatile(\"${NEWEST_${name}}\"); }" COMPILES_${name})
    if(NOT COMPILES_${name})
      return()
    endif()
  endif()
  add_library(${name} MODULE
    attention.cc experts.cc formula.cc head.cc limits.cc linear.cc lora.cc product.cc recurrence.cc rowwise.cc
    sampling.cc segment.cc self_attention.cc sound.cc)
  target_compile_definitions(${name} PRIVATE GEMMA_ISA_HEADER="isa/${name}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE common Threads::Threads)
  # Template instances of the standard library must not be taken from another variant.
  target_link_options(${name} PRIVATE $<$<PLATFORM_ID:Linux>:-Wl,-Bsymbolic>)
  set_target_properties(${name} PROPERTIES PREFIX libgemma_ SUFFIX .so)
  install(TARGETS ${name} DESTINATION gemma_engine/kernels)
endfunction()

add_variant(portable)
target_sources(portable PRIVATE cpu.cc)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512bw -mavx512vl)
  add_variant(avx2 ${avx2})
  add_variant(zen2 ${avx2})
  add_variant(avx512bw ${avx512})
  add_variant(avx512 ${avx512} -mavx512vnni)
  add_variant(avx512bf16 ${avx512} -mavx512vnni -mavx512bf16)
  add_variant(amx ${avx512} -mavx512vnni -mamx-tile -mamx-int8 -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_variant(neon -march=armv8.2-a+dotprod)
  add_variant(i8mm -march=armv8.2-a+dotprod+i8mm)
endif()
