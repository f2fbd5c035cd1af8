# What the checker needs to find the lines of a kernel that is part of a program.
set_source_files_properties(tests/sim/own_kernel.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS
                            "-gdwarf-4;-g1;-fno-omit-frame-pointer;-fno-optimize-sibling-calls")
