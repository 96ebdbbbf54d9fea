"""The CPU kernels, in C++, and their build. `worker.backend.llama.kernels` loads the library.

extension.cpp      the buffer type through which llama.cpp hands over weights and operations
repack.cpp         the order in which weights lie in memory
product.cpp        divides a matrix product among the threads
half_product.cpp   the same for F16 weights
attention.cpp      divides attention among the threads, and finds the cells that tokens see
isa.cpp            the inner loops, compiled once for each instruction set from the `tiles` folder
"""
