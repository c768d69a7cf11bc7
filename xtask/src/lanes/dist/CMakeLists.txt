# A project that finds MPI and runs its tests in the way that CMake's manual gives.
cmake_minimum_required(VERSION 3.16)
project(user C CXX)
find_package(MPI REQUIRED)
enable_testing()

file(WRITE ${CMAKE_BINARY_DIR}/ring.cpp "#include \"${RING}\"\n")
add_executable(ring_C ${RING})
add_executable(ring_CXX ${CMAKE_BINARY_DIR}/ring.cpp)
foreach(language C CXX)
    target_link_libraries(ring_${language} MPI::MPI_${language})
    add_test(NAME ${language} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 3
        ${MPIEXEC_PREFLAGS} $<TARGET_FILE:ring_${language}> ${MPIEXEC_POSTFLAGS})
    set_tests_properties(${language} PROPERTIES PASS_REGULAR_EXPRESSION "Tagwire.*: 3 hops")
endforeach()
