# Built-in functions of GCC and Clang.

cdef extern from *:
    int count_trailing_zeros "__builtin_ctzll" (unsigned long long word) nogil
