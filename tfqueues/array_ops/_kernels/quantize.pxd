cdef enum Rounding:
    _NONE
    _TO_EVEN
    _UP
    _AWAY
