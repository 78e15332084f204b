# Read by llama.cpp's own build. The Python package forces on a library of command-line helpers that it never loads.
set(LLAMA_BUILD_COMMON OFF)
