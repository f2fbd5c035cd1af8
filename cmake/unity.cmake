# With KACHEL_UNITY, replaces the files in the list `variable` by fewer, larger ones. CMake's own unity build would make
# the names that are local to two files collide, which scripts/unity.py avoids.
function(kachel_unite variable name)
  if(NOT KACHEL_UNITY)
    return()
  endif()
  find_program(KACHEL_PYTHON3 python3 REQUIRED)
  set(script "${PROJECT_SOURCE_DIR}/scripts/unity.py")
  execute_process(COMMAND "${KACHEL_PYTHON3}" "${script}" "${PROJECT_BINARY_DIR}/generated/${name}" ${${variable}}
                  OUTPUT_VARIABLE units OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${script}" ${${variable}})
  set(${variable} "${units}" PARENT_SCOPE)
endfunction()
